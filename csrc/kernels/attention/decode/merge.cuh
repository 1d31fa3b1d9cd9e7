// How the partials of decode attention become results: a CTA's warps', and then a row's workers'.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>
#include <graphpdl/common/ticket.cuh>

namespace graphpdl {

// Four of a head's values, over the partials that were added. Their order is fixed.
struct Merged {
  float4 values = {0, 0, 0, 0};
  float peak = kNoScore, total = 0;

  template <class Partials>
  __device__ __forceinline__ void add(const Partials* partials, int count, int head, int column) {
    const float earlier = peak;
#pragma unroll 8
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, partials[i][head].peak);
    const float kept = power_of_two(earlier - peak);
    values = {values.x * kept, values.y * kept, values.z * kept, values.w * kept}, total *= kept;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const auto& partial = partials[i][head];
      const float fade = power_of_two(partial.peak - peak);
      const float4 part = *reinterpret_cast<const float4*>(partial.values + column);
      values.x += fade * part.x, values.y += fade * part.y;
      values.z += fade * part.z, values.w += fade * part.w;
      total += fade * partial.total;
    }
  }
};

// Only a worker's first and last rows can be split. Their partials go to the workspace, and the
// worker that is last to finish merges them all.
template <class S>
class Merger {
  using Partials = typename S::Partials;
  static constexpr int kQuads = ceil_div(S::kCtaHeads * S::kSize, 4 * S::kThreads);

 public:
  __device__ __forceinline__ Merger(typename S::Shared& shared, const RowSchedule<S>& schedule,
                                    void* workspace, u64* tickets, bf16* y, i64 y_stride, int warp)
      : shared_(shared),
        schedule_(schedule),
        workspace_(static_cast<Partials*>(workspace)),
        tickets_(tickets),
        y_(y),
        y_stride_(y_stride),
        warp_(warp) {}

  // Follows the schedule's `make`. A barrier must come before the first segment.
  __device__ __forceinline__ void find_splits() {
    split_ = {0, 0};
    if (!keeps_ticket() || schedule_.keeps_rows_whole()) return;
    const bool exists = schedule_.first_row() != RowSchedule<S>::kNoRow &&
                        (end() == 0 || shared_.last_row != shared_.first_row);
    split_ = exists ? schedule_.split_of(row_of(end())) : Split{0, 0};
    if (S::lane() == 0) shared_.splits[end()] = split_;
  }

  __device__ __forceinline__ u64 read_ticket() const { return has_ticket() ? ticket().read() : 0; }
  __device__ __forceinline__ void open_ticket(u64 read) const {
    if (has_ticket()) ticket().open(read);
  }

  __device__ __forceinline__ void store_padding_rows() const {
#pragma unroll 1
    for (int row = S::worker() + warp_ * S::workers(); row < schedule_.rows;
         row += S::kWarps * S::workers()) {
      if (shared_.positions[row] >= 0) continue;
#pragma unroll 1
      for (int i = 4 * S::lane(); i < S::kCtaHeads * S::kSize; i += 4 * 32)
        store(row, i / S::kSize, i % S::kSize, {0, 0, 0, 0}, 0);
    }
  }

  // Once the warps' partials are in shared memory.
  __device__ __forceinline__ void finish_segment(int row, float value_scale) const {
    const Split split = schedule_.keeps_rows_whole() ? Split{0, 1}
                        : row == shared_.first_row   ? shared_.splits[0]
                        : row == shared_.last_row    ? shared_.splits[1]
                                                     : Split{0, 1};
    for_each_quad([&](int, int head, int column) {
      Merged merged;
      merged.add(shared_.partials, S::kWarps, head, column);
      if (split.count == 1) {
        store(row, head, column, merged.values, value_scale * reciprocal(merged.total));
        return;
      }
      auto& partial = partials_of(split)[S::worker() - split.first][head];
      *reinterpret_cast<float4*>(partial.values + column) = merged.values;
      if (column == 0)
        *reinterpret_cast<float4*>(&partial.peak) = {merged.peak, merged.total, 0, 0};
    });
  }

  // After the last segment.
  __device__ __forceinline__ void finish_splits(float value_scale) const {
    if (schedule_.keeps_rows_whole()) return;
    if (shared_.splits[0].count < 2 && shared_.splits[1].count < 2) return;
    __syncthreads();
    if (keeps_ticket() && S::lane() == 0) {
      const Split split = shared_.splits[end()];
      shared_.merges[end()] = split.count > 1 && ticket_of(split).is_last_of(split.count);
    }
    __syncthreads();
#pragma unroll 1
    for (int end = 0; end < 2; ++end)
      if (shared_.merges[end]) merge_workers(row_of(end), shared_.splits[end], value_scale);
  }

 private:
  // Two warps keep a ticket each: for the first row (end 0) and for the last (end 1).
  __device__ __forceinline__ int end() const { return S::kWarps - 1 - warp_; }
  __device__ __forceinline__ bool keeps_ticket() const { return end() < 2; }
  __device__ __forceinline__ bool has_ticket() const { return split_.count > 1 && S::lane() == 0; }
  __device__ __forceinline__ int row_of(int end) const {
    return end ? shared_.last_row : shared_.first_row;
  }
  __device__ __forceinline__ Ticket ticket() const { return ticket_of(split_); }
  __device__ __forceinline__ Ticket ticket_of(Split split) const {
    return {tickets_ + S::team() * S::workers() + split.first};
  }

  // Split rows have different first workers, and each ends where the next may begin. So with
  // twice that number as its first place, a row's partials never reach the next row's.
  __device__ __forceinline__ Partials* partials_of(Split split) const {
    return workspace_ + 2 * (S::team() * S::workers() + split.first);
  }

  __device__ __forceinline__ void merge_workers(int row, Split split, float value_scale) const {
    Merged merged[kQuads];
#pragma unroll 1
    for (int first = 0; first < split.count; first += S::kGathered) {
      const int count = min(split.count - first, S::kGathered);
      const uint4* source = reinterpret_cast<const uint4*>(partials_of(split) + first);
      for (int i = threadIdx.x; i < count * int{sizeof(Partials) / 16}; i += S::kThreads)
        copy_vector(reinterpret_cast<uint4*>(shared_.gathered) + i, source + i);
      await_words();
      __syncthreads();
      for_each_quad([&](int quad, int head, int column) {
        merged[quad].add(shared_.gathered, count, head, column);
      });
      __syncthreads();
    }
    for_each_quad([&](int quad, int head, int column) {
      store(row, head, column, merged[quad].values, value_scale * reciprocal(merged[quad].total));
    });
  }

  template <class Action>
  static __device__ __forceinline__ void for_each_quad(Action action) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const u32 i = 4 * (quad * S::kThreads + threadIdx.x);
      if (i < S::kCtaHeads * S::kSize) action(quad, i / S::kSize, i % S::kSize);
    }
  }

  __device__ __forceinline__ void store(int row, int head, int column, float4 v,
                                        float factor) const {
    const int query = S::first_query() + head;
    if (query >= S::kGroup) return;
    bf16* target = y_ + row * y_stride_ + (S::kv_head() * S::kGroup + query) * S::kSize + column;
    *reinterpret_cast<uint2*>(target) = {to_bf16_pair(v.x * factor, v.y * factor),
                                         to_bf16_pair(v.z * factor, v.w * factor)};
  }

  typename S::Shared& shared_;
  const RowSchedule<S>& schedule_;
  Partials* const workspace_;
  u64* const tickets_;
  bf16* const y_;
  const i64 y_stride_;
  const int warp_;
  Split split_;
};

}  // namespace graphpdl
