// The last launch of the absorbed form: it merges each row's partials, and multiplies by W_UV.
//
// A CTA takes kValueTiles × 16 rows of one head's W_UV into shared memory before the wait, a slice
// to each warp. The eight columns of a product are kTurnRows rows; if those are fewer, several
// columns share out a row's partials. Config, from ops/latent_attention/absorbed.py, also has:
//   kRagged   its rows are the slots of latent_attention/plan.cuh;
//   kOneRow   there is one row, whose first partials it reads before it knows their count.
#pragma once

#include <graphpdl/latent_attention/absorbed/workspace.cuh>

namespace graphpdl {

// A lane's 16 columns of a row's mean latent. Partials are added in a fixed order.
template <class C>
class MergedLatent {
 public:
  static constexpr int kWays = 8 / C::kTurnRows;

  __device__ __forceinline__ MergedLatent(const u32* partials, const float* log_totals, int head,
                                          Split split)
      : partials_(partials + threadIdx.x / 32 * kSliceWords), log_totals_(log_totals), head_(head) {
    int next = threadIdx.x / 4 % kWays;
    if constexpr (C::kOneRow) add<1, true>({0, split.count}, next), next += kWays;
#pragma unroll 1
    for (; next < split.count; next += kBatch * kWays) add<kBatch, false>(split, next);
  }

  // The whole warp calls it. A row without partials gives zeros.
  __device__ __forceinline__ LaneWords finish() {
    float peak = peak_;
#pragma unroll
    for (int gap = 4; gap < 4 * kWays; gap *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
    const auto over_ways = [&, fade = power_of_two(peak_ - peak)](float value) {
      if constexpr (kWays > 1) value *= fade;
#pragma unroll
      for (int gap = 4; gap < 4 * kWays; gap *= 2) value += __shfl_xor_sync(~0u, value, gap);
      return value;
    };
    const float total = over_ways(total_), factor = total == 0 ? 0 : reciprocal(total);
    LaneWords words;
#pragma unroll
    for (int w = 0; w < 8; ++w)
      words.at[w] =
          to_bf16_pair(over_ways(sums_[2 * w]) * factor, over_ways(sums_[2 * w + 1]) * factor);
    return words;
  }

 private:
  static constexpr int kBatch = 4;  // Partials in flight.

  template <int kCount, bool kBlind>
  __device__ __forceinline__ void add(Split split, int next) {
    LaneWords means[kCount] = {};
    float logs[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!kBlind && next + i * kWays >= split.count) continue;
      const int partial = split.first + next + i * kWays;
      means[i] = LaneWords::load(partials_ + Workspace<C>::partial_offset(partial, head_));
      logs[i] = __ldcg(log_totals_ + partial * C::kHeads + head_);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool exists = next + i * kWays < split.count;
      const float peak = exists ? fmaxf(peak_, logs[i]) : peak_;
      const float fade = power_of_two(peak_ - peak);
      const float share = exists ? power_of_two(logs[i] - peak) : 0;
      peak_ = peak, total_ = fmaf(total_, fade, share);
#pragma unroll
      for (int v = 0; v < 16; ++v) {
        const u32 word = kBlind && !exists ? 0 : means[i].at[v / 2];
        const float mean = __uint_as_float(v % 2 ? word & 0xffff0000u : word << 16);
        sums_[v] = fmaf(sums_[v], fade, share * mean);
      }
    }
  }

  const u32* const partials_;
  const float* const log_totals_;
  const int head_;
  float sums_[16] = {}, peak_ = kNoScore, total_ = 0;
};

// A warp's slice of the CTA's rows of W_UV, in shared memory.
template <class C>
class ValueRows {
 public:
  static constexpr int kCount = 16 * C::kValueTiles;
  using Slice = uint4[kCount][kSliceColumns / 8];  // Swizzled by the row's low three bits.

  __device__ __forceinline__ explicit ValueRows(Slice& slice) : slice_(shared_address(slice)) {}

  __device__ __forceinline__ void load(const bf16* first_row) const {
    const u32 row = lane() / 8, column = threadIdx.x / 32 * kSliceColumns + lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      early_copy_vector((slice_ + 128 * i + 16 * lane()) ^ (row + i % 8) * 16,
                        first_row + (row + i) * C::kRank + column,
                        C::kRank % kSliceColumns == 0 || column < C::kRank, evict_first_policy());
    close_copies();
  }

  // Calls `store(column of the product, row of W_UV, sum over the slice)`.
  template <class Store>
  __device__ __forceinline__ void multiply(const LaneWords& latents, Store store) const {
    await_copies<0>();
    const u32 own = (slice_ + lane() % 16 * 128 + lane() / 16 * 16) ^ lane() % 8 * 16;
#pragma unroll
    for (int t = 0; t < C::kValueTiles; ++t) {
      float sums[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k)
        multiply_tile(sums, load_tile((own ^ 32 * k) + 2048 * t),
                      {latents.at[2 * k], latents.at[2 * k + 1]});
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store(lane() % 4 * 2 + i % 2, 16 * t + i / 2 * 8 + lane() / 4, sums[i]);
    }
  }

 private:
  static __device__ __forceinline__ u32 lane() { return threadIdx.x % 32; }

  const u32 slice_;
};

template <class Config>
__global__ void __maxnreg__(80)
    latent_project(const bf16* kv_up, const u32* partials, const float* log_totals,
                   const Split* splits, const int* slot_rows, int slots, bf16* y, i64 y_stride,
                   bool triggers) {
  using C = Config;
  constexpr int kWarps = Workspace<C>::kLatentSlices, kWays = MergedLatent<C>::kWays;
  constexpr int kValues = ValueRows<C>::kCount;
  struct Shared {
    typename ValueRows<C>::Slice weights[kWarps];
    float sums[kWarps][8][kValues + 4];
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);
  extern __shared__ __align__(128) u8 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (triggers) trigger();
  const int warp = threadIdx.x / 32, head = blockIdx.y, first_value = blockIdx.x * kValues;
  const ValueRows<C> weights(shared.weights[warp]);
  if constexpr (!C::kEarly) wait();
  weights.load(kv_up + (head * (C::kNope + C::kValue) + C::kNope + first_value) * C::kRank);

  const auto split_of = [&](int first) {
    const int slot = first + threadIdx.x % 32 / 4 / kWays;
    return slot < slots ? __ldcg(reinterpret_cast<const int2*>(splits + slot)) : int2{};
  };

  wait();
  int2 next = split_of(blockIdx.z * C::kTurnRows);
#pragma unroll 1
  for (int first = blockIdx.z * C::kTurnRows; first < slots; first += gridDim.z * C::kTurnRows) {
    const int2 split = next;
    if constexpr (C::kTurnRows == 8) next = split_of(first + gridDim.z * C::kTurnRows);
    weights.multiply(
        MergedLatent<C>(partials, log_totals, head, {split.x, split.y}).finish(),
        [&](int column, int value, float sum) { shared.sums[warp][column][value] = sum; });
    __syncthreads();
    for (int i = threadIdx.x; i < least(C::kTurnRows, slots - first) * kValues; i += 32 * kWarps) {
      const int row = C::kRagged ? __ldcg(slot_rows + first + i / kValues) : first + i / kValues;
      float sum = 0;
      for (const auto& slice : shared.sums) sum += slice[i / kValues * kWays][i % kValues];
      if (row >= 0) y[row * y_stride + head * C::kValue + first_value + i % kValues] = to_bf16(sum);
    }
    __syncthreads();
  }
}

}  // namespace graphpdl
