// The last launch of the absorbed form: it multiplies each row's partials by W_UV, and merges them.
//
// A CTA takes kValueTiles × 16 rows of one head's W_UV into shared memory before the wait, a slice
// to each warp. The eight columns of a product are kTurnRows rows; if those are fewer, several
// columns, or *ways*, share out a row's partials. Merging follows the product, which leaves fewer
// values to merge. Config, from ops/latent_attention/absorbed.py, also has:
//   kRagged   its rows are the slots of latent_attention/plan.cuh;
//   kOneRow   there is one row, whose first partials it reads before it knows their count.
#pragma once

#include <graphpdl/latent_attention/absorbed/workspace.cuh>

namespace graphpdl {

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

  // 16 of the rows, and 16 of their columns.
  __device__ __forceinline__ Tile tile(int down, int across) const {
    const u32 own = (slice_ + lane() % 16 * 128 + lane() / 16 * 16) ^ lane() % 8 * 16;
    return load_tile((own ^ 32 * across) + 2048 * down);
  }

 private:
  static __device__ __forceinline__ u32 lane() { return threadIdx.x % 32; }

  const u32 slice_;
};

// A warp's part of a turn's results. Lane l loads and weighs the partials of column l / 4, in a
// fixed order, and holds the sums of the two columns from 2(l % 4).
template <class C>
class MergedValues {
 public:
  static constexpr int kWays = 8 / C::kTurnRows;

  __device__ __forceinline__ MergedValues(const ValueRows<C>& weights, const u32* partials,
                                          const float* log_totals, int head, Split split)
      : weights_(weights),
        partials_(partials + threadIdx.x / 32 * kSliceWords),
        log_totals_(log_totals),
        head_(head) {
    int next = threadIdx.x / 4 % kWays;
    if constexpr (C::kOneRow) add<1, true>({0, split.count}, next), next += kWays;
#pragma unroll 1
    for (; __any_sync(~0u, next < split.count); next += kBatch * kWays)
      add<kBatch, false>(split, next);
  }

  // Calls `store(row of the turn, row of W_UV, sum)`. A row without partials gives zeros.
  template <class Store>
  __device__ __forceinline__ void finish(Store store) {
    float peak = peak_;
#pragma unroll
    for (int gap = 4; gap < 4 * kWays; gap *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
    const float fade = kWays > 1 ? power_of_two(peak_ - peak) : 1;
    float total = total_ * fade;
#pragma unroll
    for (int gap = 4; gap < 4 * kWays; gap *= 2) total += __shfl_xor_sync(~0u, total, gap);
    scale_by(total == 0 ? 0 : fade * reciprocal(total));

    constexpr int kPair = least(kWays, 2);
#pragma unroll
    for (int i = 0; i < 4 * C::kValueTiles; i += kPair) {
      const float* own = sums_[i / 4] + i % 4;
      const float sum = sum_over_lanes<kWays / kPair>(kPair == 2 ? own[0] + own[1] : own[0]);
      if (const int column = threadIdx.x % 4 * 2 + i % 2; column % kWays == 0)
        store(column / kWays, i / 2 * 8 + threadIdx.x % 32 / 4, sum);
    }
  }

 private:
  static constexpr int kBatch =
      C::kValueTiles > 2 || C::kTurnRows == 8 ? 3 : 4;  // Partials in flight.

  // Of the two columns whose sums this lane holds.
  static __device__ __forceinline__ float2 for_sums(float value) {
    const int first = threadIdx.x % 4 * 8;
    return {__shfl_sync(~0u, value, first), __shfl_sync(~0u, value, first + 4)};
  }

  __device__ __forceinline__ void scale_by(float factor) {
    const float2 factors = for_sums(factor);
#pragma unroll
    for (int i = 0; i < 4 * C::kValueTiles; ++i)
      sums_[i / 4][i % 4] *= i % 2 ? factors.y : factors.x;
  }

  template <int kCount, bool kBlind>
  __device__ __forceinline__ void add(Split split, int next) {
    const auto exists = [&](int i) { return next + i * kWays < split.count; };
    LaneWords means[kCount] = {};
    float logs[kCount] = {}, peak = peak_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!kBlind && !exists(i)) continue;
      const int partial = split.first + next + i * kWays;
      means[i] = LaneWords::load(partials_ + Workspace<C>::partial_offset(partial, head_));
      logs[i] = __ldcg(log_totals_ + partial * C::kHeads + head_);
    }
    await_copies<0>();
    if (kBlind && !exists(0)) means[0] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) peak = exists(i) ? fmaxf(peak, logs[i]) : peak;
    const float fade = power_of_two(peak_ - peak);
    peak_ = peak, total_ *= fade;
    if constexpr (!kBlind) scale_by(fade);
    float2 shares[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float share = exists(i) ? power_of_two(logs[i] - peak) : 0;
      shares[i] = for_sums(share), total_ += share;
    }
#pragma unroll
    for (int t = 0; t < C::kValueTiles; ++t) {
      float products[kCount][4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const Tile tile = weights_.tile(t, k);
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          multiply_tile(products[i], tile, {means[i].at[2 * k], means[i].at[2 * k + 1]});
      }
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i)
        sums_[t][i % 4] = fmaf(products[i / 4][i % 4], i % 2 ? shares[i / 4].y : shares[i / 4].x,
                               sums_[t][i % 4]);
    }
  }

  const ValueRows<C>& weights_;
  const u32* const partials_;
  const float* const log_totals_;
  const int head_;
  float sums_[C::kValueTiles][4] = {}, peak_ = kNoScore, total_ = 0;
};

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    latent_project(const bf16* kv_up, const u32* partials, const float* log_totals,
                   const Split* splits, const int* slot_rows, int slots, bf16* y, i64 y_stride,
                   bool triggers) {
  using C = Config;
  constexpr int kWarps = Workspace<C>::kLatentSlices, kWays = MergedValues<C>::kWays;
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
  int2 split = split_of(blockIdx.z * C::kTurnRows);
#pragma unroll 1
  for (int first = blockIdx.z * C::kTurnRows; first < slots; first += gridDim.z * C::kTurnRows) {
    MergedValues<C> merged(weights, partials, log_totals, head, {split.x, split.y});
    if constexpr (C::kTurnRows == 8) split = split_of(first + gridDim.z * C::kTurnRows);
    merged.finish([&](int row, int value, float sum) { shared.sums[warp][row][value] = sum; });
    __syncthreads();
    for (int i = threadIdx.x; i < least(C::kTurnRows, slots - first) * kValues; i += 32 * kWarps) {
      const int row = C::kRagged ? __ldcg(slot_rows + first + i / kValues) : first + i / kValues;
      float sum = 0;
      for (const auto& slice : shared.sums) sum += slice[i / kValues][i % kValues];
      if (row >= 0) y[row * y_stride + head * C::kValue + first_value + i % kValues] = to_bf16(sum);
    }
    if constexpr (C::kTurnRows < 8) break;  // So few rows take one turn.
    __syncthreads();
  }
  await_copies<0>();  // If all rows were padding, nothing has yet.
}

}  // namespace graphpdl
