// The whole absorbed form for one row with a short table, in one launch.
//
// Before its wait it loads its parts of W_UK and W_UV, guesses the position and its
// first pages, and prefetches those keys into L2. So only one trip to memory follows the wait.
// Every cluster reads all the keys, which is why long rows are not for it.
// latent_attention/sm90/shape.cuh explains how work is cut up.
#pragma once

#include <graphpdl/latent_attention/absorbed/key_columns.cuh>
#include <graphpdl/latent_attention/rows.cuh>
#include <graphpdl/latent_attention/sm90/loader.cuh>
#include <graphpdl/latent_attention/sm90/results.cuh>
#include <graphpdl/latent_attention/sm90/softmax.cuh>

namespace graphpdl {

// Scheduling.trigger_phase.
enum FusedPhase { kAtEntry, kAfterQueries, kAfterKeys };

// Its registers leave room on the SM for a CTA of `linear`.
template <class Config>
__global__ void __maxnreg__(112)
    latent_fused(const bf16* q, const bf16* kv, const Index<Config::kWidePositions>* positions,
                 const bf16* gain, float eps, Rope rope, const float* rope_table, float magnitude,
                 uint4* kv_cache, u32 page_count, u32 page_stride, u32 token_stride,
                 const Index<Config::kWideTables>* tables, int table_length, const bf16* kv_up,
                 float scale, bf16* y, int trigger_phase) {
  using S = FusedShape<Config>;
  // The last two warps have the fewest keys.
  constexpr int kEntryWarp = S::kWarps - 1, kTurningWarp = S::kWarps - 2;
  extern __shared__ __align__(128) u8 memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if (trigger_phase == kAtEntry) trigger();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < 2 * S::kWarps) shared.scored[threadIdx.x / 2][threadIdx.x % 2].init(1);
  if (threadIdx.x == 0) shared.finished.init(1);
  publish_barriers();
  __syncwarp();
  arrive_at_cluster();
  const Pages<S> pages{kv_cache, nullptr, page_count, page_stride, token_stride,
                       0,        tables,  0,          table_length};
  StepRing<S> ring(pages, positions, shared.rings[warp], warp);
  const auto guess = ring.guess(0), later = ring.guess(1);
  Rotation<S> rotation(rope, rope_table, magnitude);
  CacheEntry<S>::prefetch(gain);
  if constexpr (!S::kEarly) wait();
  const KeyColumns<S> columns(kv_up, S::head_of(warp), S::rank() * kSliceColumns + warp % 4 * 16);
  FusedResults<S> results(shared, kv_up, warp);
  ring.prefetch(guess, 0), ring.prefetch(later, 1);
  await_cluster();

  wait();
  typename StepRing<S>::Indices truth;
  typename KeyColumns<S>::Queries queries;
  const auto load_the_rest = [&] {
    truth = ring.read();
    queries = columns.load(q, 0, {S::lane() < 4 ? 0 : -1, -1});
    __syncwarp();  // Keeps those loads ahead of the copies, and of the first use of one.
    ring.start(guess);
  };
  if (warp == kEntryWarp) {
    CacheEntry<S> entry(kv, gain);
    rotation.load_frequencies();
    load_the_rest();
    entry.normalise(eps), rotation.aim(pages.checked(truth.position));
    entry.store(shared.own, rotation);
  } else if (warp == kTurningWarp) {
    const int head = S::lane() / 16;
    const uint2 words =
        rotation.load(q + (2 * blockIdx.y + head + 1) * (S::kNope + S::kRope) - S::kRope);
    rotation.load_frequencies();
    load_the_rest();
    rotation.aim(pages.checked(truth.position));
    rotation.finish(words, [&](int number, u32 word) { shared.turned[head][number] = word; });
  } else {
    load_the_rest();
  }
  const int position = pages.checked(truth.position);
  columns.multiply(queries, [&](int row, int word, u32 pair) {
    if (row == 0) shared.absorbed[warp / 4][word % kSliceWords] = pair;
  });
  ring.confirm(guess, truth);
  results.leave_ring();
  ring.refill(-1, position);
  __syncthreads();
  if (trigger_phase == kAfterQueries) trigger();

  if (warp == kEntryWarp && position >= 0 && blockIdx.x + blockIdx.y == 0) {
    const auto page = pages.page_of(0, position);
    for (int i = S::lane(); i < S::kSize / 8 && pages.holds(page); i += 32)
      kv_cache[pages.slot_in(page, position, 0) + i] = shared.own[i];
  }
  ClusterSoftmax<S> softmax(shared, warp);
#pragma unroll 1
  for (int step = 0, own = position - warp * kStepKeys; own >= 0; ++step, own -= S::kRoundKeys) {
    softmax.add(ring.await(step), step, own, scale);
    ring.refill(step, position);
  }
  softmax.write();
  __syncthreads();
  if (trigger_phase >= kAfterKeys) trigger();
  results.send_product();
  if (warp == 0) results.store(y);
}

}  // namespace graphpdl
