// Attention over a paged KV cache, one new token a row, with QK norm, RoPE and the cache write.
//
// Before its wait it only prefetches into L2, steered by guesses at the position and the pages,
// which it reads again afterwards. attention/shape.cuh explains how the work is cut up.
#pragma once

#include <graphpdl/attention/chunks.cuh>
#include <graphpdl/attention/heads.cuh>

namespace graphpdl {

// One CTA's part of a launch.
template <class S>
class AttentionCta {
 public:
  __device__ __forceinline__ AttentionCta(typename S::Shared& shared, const bf16* qkv,
                                          i64 qkv_stride, const Pages<S>& pages,
                                          const HeadMaker<S>& maker)
      : shared_(shared), qkv_(qkv), qkv_stride_(qkv_stride), pages_(pages), maker_(maker) {
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i)
      sources_[i] = settled(source_of(row, warp + i * S::kWarps));
  }

  const int row = blockIdx.x / S::kSplits, rank = blockIdx.x % S::kSplits;
  const int warp = uniform(threadIdx.x / 32);

  static __device__ __forceinline__ int kv_head() { return blockIdx.y / S::kTeams; }

  // Starts to load the heads that this warp makes: queries first, then the key and the value.
  __device__ __forceinline__ void load_heads() {
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = warp + i * S::kWarps;
      if (makes(head)) raw_[i] = maker_.load(sources_[i], kind_of(head));
    }
  }

  // Normalises and rotates them into shared memory.
  __device__ __forceinline__ void finish_heads(int position) {
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = warp + i * S::kWarps;
      if (makes(head)) maker_.finish(raw_[i], kind_of(head), position, shared_.heads[head]);
    }
  }

  // One warp, the one with the least else to do, copies the finished key and value to the cache.
  __device__ __forceinline__ void write_cache(typename S::PageId page, int position) const {
    if (rank || first_query() || warp != S::kWarps - 1 || !pages_.holds(page)) return;
    for (int i = threadIdx.x % 32; i < S::kSize / 4; i += 32) {
      const int head = S::kCtaHeads + i / (S::kSize / 8), vector = i % (S::kSize / 8);
      cache_of(head)[pages_.slot_in(page, position) + vector] =
          reinterpret_cast<const uint4*>(shared_.heads[head])[vector];
    }
  }

  // Whether row `other`, at `its_position`, writes a key that this row attends to.
  __device__ __forceinline__ bool follows(int other, int its_position, int position) const {
    if (its_position < 0 || its_position >= position) return false;
    const auto page = pages_.page_of(other, its_position);
    return pages_.holds(page) & (page == pages_.page_of(row, its_position));
  }

  // CTAs cannot wait for each other, so each writes for itself the keys and values that it needs
  // from other rows. They all write the same bits.
  __device__ __forceinline__ void redo_writes_of_other_rows(int rows, int position) const {
#pragma unroll 1
    for (int other = warp; other < rows; other += S::kWarps) {
      const int its_position = pages_.checked(pages_.stated_position(other));
      if (!follows(other, its_position, position) || its_position / kChunkKeys % S::kSplits != rank)
        continue;
      const u32 slot = pages_.slot_in(pages_.page_of(other, its_position), its_position);
#pragma unroll
      for (int head = S::kCtaHeads; head < S::kCtaHeads + 2; ++head)
        maker_.finish(maker_.load(source_of(other, head), kind_of(head)), kind_of(head),
                      its_position, reinterpret_cast<bf16*>(cache_of(head) + slot));
    }
  }

  // Merges the warps' partials, and then the CTAs' in the first CTA, which stores them.
  __device__ __forceinline__ void merge_and_store(int position, bf16* y) const {
    const int chunks = position / kChunkKeys + 1, busy_ctas = least(chunks, S::kSplits);
    const int busy_warps = ceil_div(chunks - rank, S::kSplits);
    const auto of_warps = [&](int head, int column) {
      const auto partial_at = [&](int i) -> auto& { return shared_.warps[i].partials[head]; };
      return merge<S::kWarps>(partial_at, busy_warps, column);
    };
    if constexpr (S::kSplits == 1) {
      for_each_quad([&](int head, int column) { store(y, head, column, of_warps(head, column)); });
    } else {
      for_each_quad(
          [&](int head, int column) { send_to_first_cta(head, column, of_warps(head, column)); });
      if (rank) return;
      if (threadIdx.x == 0)
        shared_.inbox_filled.arrive_expecting(busy_ctas * S::kCtaHeads *
                                              sizeof(typename S::Partial));
      shared_.inbox_filled.await(0);
      for_each_quad([&](int head, int column) {
        const auto partial_at = [&](int i) -> auto& { return shared_.inbox[i][head]; };
        store(y, head, column, merge<S::kSplits>(partial_at, busy_ctas, column));
      });
    }
  }

  __device__ __forceinline__ void store_zeros(bf16* y) const {
    for_each_quad([&](int head, int column) { store(y, head, column, {{0, 0, 0, 0}, 0, 1}); });
  }

 private:
  static constexpr int kWarpHeads = ceil_div(S::kCtaHeads + 2, S::kWarps);

  static __device__ __forceinline__ int first_query() {
    return blockIdx.y % S::kTeams * S::kCtaHeads;
  }
  static __device__ __forceinline__ bool makes(int head) {
    return head < S::kCtaHeads ? S::kAttends : head < S::kCtaHeads + 2;
  }
  static __device__ __forceinline__ HeadKind kind_of(int head) {
    return head < S::kCtaHeads    ? HeadKind::kQuery
           : head == S::kCtaHeads ? HeadKind::kKey
                                  : HeadKind::kValue;
  }

  __device__ __forceinline__ uint4* cache_of(int head) const {
    return head == S::kCtaHeads ? pages_.keys : pages_.values;
  }

  // A last team with too few queries repeats the last, and does not store it.
  __device__ __forceinline__ const bf16* source_of(int of_row, int head) const {
    const int index = head < S::kCtaHeads
                          ? kv_head() * S::kGroup + least(first_query() + head, S::kGroup - 1)
                          : (S::kGroup + head - S::kCtaHeads) * S::kKvHeads + kv_head();
    return qkv_ + of_row * qkv_stride_ + index * S::kSize;
  }

  template <class Action>
  static __device__ __forceinline__ void for_each_quad(Action action) {
#pragma unroll
    for (int first = 0; first < S::kCtaHeads * S::kSize; first += 4 * S::kThreads) {
      const u32 i = first + 4 * threadIdx.x;
      if (i < S::kCtaHeads * S::kSize) action(i / S::kSize, i % S::kSize);
    }
  }

  __device__ __forceinline__ void send_to_first_cta(int head, int column,
                                                    const Merged& merged) const {
    auto& partial = shared_.inbox[rank][head];
    send(reinterpret_cast<float4*>(partial.values + column), 0, merged.values,
         shared_.inbox_filled);
    if (column == 0)
      send(reinterpret_cast<float4*>(&partial.peak), 0, {merged.peak, merged.total, 0, 0},
           shared_.inbox_filled);
  }

  __device__ __forceinline__ void store(bf16* y, int head, int column, const Merged& merged) const {
    if (first_query() + head >= S::kGroup) return;
    const float share = reciprocal(merged.total);
    const float4 v = merged.values;
    *reinterpret_cast<uint2*>(y + (kv_head() * S::kGroup + first_query() + head) * S::kSize +
                              column) = {to_bf16_pair(v.x * share, v.y * share),
                                         to_bf16_pair(v.z * share, v.w * share)};
  }

  typename S::Shared& shared_;
  const bf16* qkv_;
  const i64 qkv_stride_;
  const Pages<S>& pages_;
  const HeadMaker<S>& maker_;
  const bf16* sources_[kWarpHeads];
  typename HeadMaker<S>::Raw raw_[kWarpHeads];
};

// The register cap leaves room on the SM for a CTA of `linear`.
template <class Config>
__global__ void __maxnreg__(Config::kSize <= 128 ? 104 : 208)
    attention(const bf16* qkv, i64 qkv_stride, uint4* k_cache, uint4* v_cache, u32 page_count,
              u32 page_stride, u32 token_stride,
              const typename AttentionShape<Config>::Position* positions, int position_stride,
              const typename AttentionShape<Config>::PageId* tables, int table_stride,
              int table_length, const bf16* q_gain, const bf16* k_gain, bf16* y, i64 y_stride,
              int rows, float eps, float scale, Rope rope, int trigger_phase) {
  using S = AttentionShape<Config>;
  extern __shared__ __align__(16) u8 memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if (trigger_phase == 0) trigger();
  if constexpr (S::kSplits > 1) {
    if (threadIdx.x == 0) shared.inbox_filled.init(1), publish_barriers();
    __syncwarp();
    arrive_at_cluster();
  }

  const int head_start = AttentionCta<S>::kv_head() * S::kSize / 8;
  const Pages<S> pages{k_cache + head_start, v_cache + head_start,
                       page_count,           page_stride,
                       token_stride,         positions,
                       position_stride,      tables,
                       table_stride,         table_length};
  const HeadMaker<S> maker(rope, q_gain, k_gain, eps);
  AttentionCta<S> cta(shared, qkv, qkv_stride, pages, maker);
  ChunkWalker<S> walker(shared, pages, cta.row, cta.warp, cta.warp * S::kSplits + cta.rank);
  maker.prefetch_gains();
  if constexpr (S::kAttends) walker.prefetch_by_guess();
  if constexpr (S::kSplits > 1) await_cluster();
  y += cta.row * y_stride;

  wait();
  if (trigger_phase == 1) trigger();
  const auto stated = pages.stated_position(cta.row);
  const auto others = S::kShares && threadIdx.x < rows ? pages.stated_position(threadIdx.x) : -1;
  const auto first_page = S::kAttends ? walker.first_page() : 0;
  cta.load_heads();
  __syncwarp();  // Keeps those loads together, ahead of their first use.
  const int position = pages.checked(stated);
  if (position < cta.rank * kChunkKeys) {
    if (S::kAttends && cta.rank == 0) cta.store_zeros(y);
    return;
  }

  const auto own_page = S::kWrites ? pages.page_of(cta.row, position) : 0;
  if constexpr (S::kAttends) walker.start(first_page, position);
  const bool follows = S::kShares && cta.follows(threadIdx.x, pages.checked(others), position);
  cta.finish_heads(position);
  if (__syncthreads_or(follows) && S::kShares) {
    cta.redo_writes_of_other_rows(rows, position);
    await_copies<0>();
    __syncthreads();
    walker.start(first_page, position);
  }
  if constexpr (S::kWrites) cta.write_cache(own_page, position);

  if constexpr (S::kAttends) {
    walker.run(position, scale);
    if (trigger_phase == 2) trigger();
    __syncthreads();
    cta.merge_and_store(position, y);
  }
  if (trigger_phase == 3) trigger();
}

}  // namespace graphpdl
