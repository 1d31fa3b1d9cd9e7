// How the partials of decode attention become results: a CTA's warps', a cluster's CTAs', and then
// the workers' that share a row. Their order is fixed.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>
#include <graphpdl/attention/ending.cuh>
#include <graphpdl/common/ticket.cuh>

namespace graphpdl {

// A *quad* is four adjacent values of a head. This is one over some keys, not yet divided.
struct Quad {
  float4 values = {0, 0, 0, 0};
  float peak = kNoScore, total = 0;

  template <class QuadAt>
  __device__ __forceinline__ void add(int count, QuadAt quad_at) {
    const float earlier = peak;
#pragma unroll 8
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, quad_at(i).peak);
    const float kept = power_of_two(earlier - peak);
    values = {values.x * kept, values.y * kept, values.z * kept, values.w * kept}, total *= kept;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const Quad part = quad_at(i);
      const float fade = power_of_two(part.peak - peak);
      values.x += fade * part.values.x, values.y += fade * part.values.y;
      values.z += fade * part.values.z, values.w += fade * part.values.w;
      total += fade * part.total;
    }
  }
};

// Each CTA of a cluster owns a slice of the quads. Only a worker's first and last rows can be
// split. Their slices go to the workspace, and the last worker to finish merges them all.
template <class S>
class Merger {
  using Slice = typename S::Slice;

  static constexpr int kTurns = ceil_div(S::kOwned, S::kThreads);

  struct QuadEnding {
    float sink;
    uint2 gates;
  };

 public:
  // The sinks and gates of the quads that a thread stores.
  struct Endings {
    QuadEnding at[kTurns];
  };

  __device__ __forceinline__ Merger(typename S::Shared& shared, const RowSchedule<S>& schedule,
                                    void* workspace, u64* tickets, bf16* y, i64 y_stride, int warp,
                                    const Ending<S>& ending)
      : shared_(shared),
        schedule_(schedule),
        workspace_(static_cast<Slice*>(workspace)),
        tickets_(tickets),
        y_(y),
        y_stride_(y_stride),
        warp_(warp),
        ending_(ending) {
    if constexpr (S::kCluster > 1) {
      if (threadIdx.x == 0) shared.inbox_filled.init(1), publish_barriers();
      __syncwarp();
      arrive_at_cluster();
    }
  }

  // Follows the schedule's `make`. A barrier must come before the first segment.
  __device__ __forceinline__ void find_splits() {
    split_ = {0, 0};
    if (!keeps_ticket() || schedule_.keeps_rows_whole()) return;
    const bool exists = schedule_.first_row() != RowSchedule<S>::kNoRow &&
                        (end() == 0 || shared_.last_row != shared_.first_row);
    split_ = exists ? schedule_.split_of(row_of(end())) : Split{0, 0};
    if (S::lane() == 0) shared_.splits[end()] = split_;
  }

  __device__ __forceinline__ void prefetch_sinks() const {
    if (S::kHasSinks && threadIdx.x < S::kCtaHeads)
      early_prefetch(ending_.sink_at(head_of(threadIdx.x * S::kSize / 4)));
  }

  // Ahead of a merge, which hides their latency.
  __device__ __forceinline__ Endings load_endings(int row) const {
    Endings endings{};
    if constexpr (S::kHasSinks || S::kGated) {
      for_each_owned([&](int turn, int i) {
        const u32 quad = first_owned() + i;
        if (S::kHasSinks) endings.at[turn].sink = ending_.sink_of(head_of(quad));
        const auto* gates = reinterpret_cast<const uint2*>(ending_.gate_of(row, head_of(quad)));
        if (S::kGated) endings.at[turn].gates = __ldcg(gates + quad % (S::kSize / 4));
      });
    }
    return endings;
  }

  __device__ __forceinline__ u64 read_ticket() const {
    return has_ticket() ? ticket_of(split_).read() : 0;
  }
  __device__ __forceinline__ void open_ticket(u64 read) const {
    if (has_ticket()) ticket_of(split_).open(read);
  }

  __device__ __forceinline__ void store_padding_rows() const {
#pragma unroll 1
    for (int row = blockIdx.y + warp_ * gridDim.y; row < schedule_.rows;
         row += S::kWarps * gridDim.y) {
#pragma unroll 1
      for (int quad = S::lane(); quad < S::kQuads && shared_.positions[row] < 0; quad += 32)
        store(row, quad, {{0, 0, 0, 0}, 0, 1}, 0, {});
    }
  }

  // Once the warps' partials are in shared memory. `number` counts the worker's segments.
  __device__ __forceinline__ void finish_segment(int row, int number, float value_scale,
                                                 const Endings& endings) const {
    if constexpr (S::kCluster == 1) {
      for_each<S::kQuads>([&](int turn, int quad) {
        deliver(row, quad, of_warps(quad), value_scale, endings.at[turn]);
      });
    } else {
      await_cluster();  // Every CTA has an inbox, and has read what it held.
      for_each<S::kQuads>([&](int, int quad) { send_to_owner(quad, of_warps(quad)); });
      if (threadIdx.x == 0) shared_.inbox_filled.arrive_expecting(S::kCluster * owned() * 24);
      shared_.inbox_filled.await(number);
      for_each_owned([&](int turn, int i) {
        Quad merged;
        merged.add(S::kCluster, [&](int rank) { return quad_of(shared_.inbox[rank], i); });
        deliver(row, first_owned() + i, merged, value_scale, endings.at[turn]);
      });
      __syncwarp();
      if (row != schedule_.last_row()) release_to_cluster();
    }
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

  // Split rows have different first workers, and each ends where the next may begin. So from
  // twice its place on, a row's slices never reach the next row's.
  static __device__ __forceinline__ int place_of(Split split) {
    return (S::team() * S::kCluster + S::rank()) * S::workers() + split.first;
  }
  __device__ __forceinline__ Ticket ticket_of(Split split) const {
    return {tickets_ + place_of(split)};
  }
  __device__ __forceinline__ Slice* slices_of(Split split) const {
    return workspace_ + 2 * place_of(split);
  }

  static __device__ __forceinline__ int first_owned() { return S::rank() * S::kOwned; }
  static __device__ __forceinline__ int owned() {
    return max(min(S::kQuads - first_owned(), S::kOwned), 0);
  }
  static __device__ __forceinline__ Quad quad_of(const Slice& slice, int i) {
    return {slice.values[i], slice.weights[i].x, slice.weights[i].y};
  }

  static __device__ __forceinline__ int head_of(u32 quad) {
    return S::kv_head() * S::kGroup + least(S::first_query() + 4 * quad / S::kSize, S::kGroup - 1);
  }

  __device__ __forceinline__ Quad of_warps(u32 quad) const {
    Quad merged;
    merged.add(S::kStreams, [&](int warp) {
      const auto& partial = shared_.partials[warp][4 * quad / S::kSize];
      const float* values = partial.values + 4 * quad % S::kSize;
      return Quad{*reinterpret_cast<const float4*>(values), partial.peak, partial.total};
    });
    return merged;
  }

  __device__ __forceinline__ void send_to_owner(u32 quad, const Quad& merged) const {
    Slice& slice = shared_.inbox[S::rank()];
    const u32 owner = quad / S::kOwned, i = quad % S::kOwned;
    send(slice.values + i, owner, merged.values, shared_.inbox_filled);
    send(slice.weights + i, owner, {merged.peak, merged.total}, shared_.inbox_filled);
  }

  // What this worker has of a row goes to y if it is all, and else to the workspace.
  __device__ __forceinline__ void deliver(int row, int quad, const Quad& merged, float value_scale,
                                          const QuadEnding& ending) const {
    const Split split = schedule_.keeps_rows_whole() ? Split{0, 1}
                        : row == shared_.first_row   ? shared_.splits[0]
                        : row == shared_.last_row    ? shared_.splits[1]
                                                     : Split{0, 1};
    if (split.count == 1) return store(row, quad, merged, value_scale, ending);
    Slice& slice = slices_of(split)[S::worker() - split.first];
    slice.values[quad - first_owned()] = merged.values;
    slice.weights[quad - first_owned()] = {merged.peak, merged.total};
  }

  __device__ __forceinline__ void merge_workers(int row, Split split, float value_scale) const {
    const Endings endings = load_endings(row);
    Quad merged[kTurns];
#pragma unroll 1
    for (int first = 0; first < split.count; first += S::kGathered) {
      const int count = min(split.count - first, S::kGathered);
      const uint4* source = reinterpret_cast<const uint4*>(slices_of(split) + first);
#pragma unroll 2
      for (int i = threadIdx.x; i < count * int{sizeof(Slice) / 16}; i += S::kThreads)
        copy_vector(reinterpret_cast<uint4*>(shared_.gathered) + i, source + i);
      await_words();
      __syncthreads();
      for_each_owned([&](int turn, int i) {
        merged[turn].add(count, [&](int worker) { return quad_of(shared_.gathered[worker], i); });
      });
      __syncthreads();
    }
    for_each_owned([&](int turn, int i) {
      store(row, first_owned() + i, merged[turn], value_scale, endings.at[turn]);
    });
  }

  template <int kCount, class Action>
  static __device__ __forceinline__ void for_each(Action action, int count = kCount) {
#pragma unroll
    for (int turn = 0; turn < ceil_div(kCount, S::kThreads); ++turn)
      if (const int i = turn * S::kThreads + threadIdx.x; i < count) action(turn, i);
  }
  template <class Action>
  static __device__ __forceinline__ void for_each_owned(Action action) {
    for_each<S::kOwned>(action, owned());
  }

  __device__ __forceinline__ void store(int row, u32 quad, const Quad& merged, float scale,
                                        const QuadEnding& ending) const {
    if (S::first_query() + 4 * quad / S::kSize >= S::kGroup) return;
    const float factor =
        scale * reciprocal(Ending<S>::with_sink(merged.total, merged.peak, ending.sink));
    const float4 v = merged.values;
    bf16* heads = y_ + row * y_stride_ + (S::kv_head() * S::kGroup + S::first_query()) * S::kSize;
    reinterpret_cast<uint2*>(heads)[quad] = {
        Ending<S>::pair(v.x * factor, v.y * factor, ending.gates.x),
        Ending<S>::pair(v.z * factor, v.w * factor, ending.gates.y)};
  }

  typename S::Shared& shared_;
  const RowSchedule<S>& schedule_;
  Slice* const workspace_;
  u64* const tickets_;
  bf16* const y_;
  const i64 y_stride_;
  const int warp_;
  Split split_;
  const Ending<S> ending_;
};

}  // namespace graphpdl
