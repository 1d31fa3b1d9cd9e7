// How a thread of `attention_prefill` stores what it has summed for its two queries.
#pragma once

#include <graphpdl/attention/prefill/queries.cuh>
#include <graphpdl/attention/prefill/softmax.cuh>

namespace graphpdl {

// `sums` are laid out as the scores are, for a head padded to a multiple of 32 columns.
template <class S>
class Results {
 public:
  __device__ __forceinline__ Results(const PrefillTerms<S>& terms, const Softmax<S>& softmax,
                                     const float* sums)
      : terms_(terms), softmax_(softmax), sums_(sums) {}

  // A whole unit goes to y, and a part of one to the partials. The whole warp calls it.
  __device__ __forceinline__ void store(const Segment& segment, float v_scale) const {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float total = sum_over_lanes<4>(softmax_.totals[query]);
      if (agreed(segment.partial < 0))
        store_result(segment, query,
                     v_scale * reciprocal(S::kHasSinks ? with_sink(segment, query, total) : total));
      else if (Own::index(query) < segment.tile.count)
        store_partial(terms_.partials[segment.partial * S::kTileQueries + Own::index(query)], query,
                      v_scale, total);
    }
  }

 private:
  using Own = OwnQueries<S>;

  __device__ __forceinline__ float with_sink(const Segment& segment, int query, float total) const {
    const int head = Queries<S>::head_of(segment.tile.first + Own::index(query), segment.kv_head);
    return Ending<S>::with_sink(total, softmax_.peaks[query], terms_.ending.sink_of(head));
  }

  // A query's gates. The lanes of a query that is padding read those of the tile's first.
  __device__ __forceinline__ void load_gates(const Segment& segment, int query,
                                             uint4 (&gates)[Own::kVectors]) const {
    const u32 number = segment.tile.first + (softmax_.is_padding(query) ? 0 : Own::index(query));
    const bf16* source =
        terms_.ending.gate_of(number / S::kGroup, Queries<S>::head_of(number, segment.kv_head));
#pragma unroll
    for (int i = 0; i < Own::kVectors; ++i)
      if (Own::holds(i)) gates[i] = load_vector(source + Own::column_of(i));
  }

  __device__ __forceinline__ void store_result(const Segment& segment, int query,
                                               float factor) const {
    bf16* target = terms_.y + Queries<S>::offset(segment.tile.first + Own::index(query),
                                                 segment.kv_head, terms_.y_stride);
    uint4 gates[Own::kVectors] = {};
    if constexpr (S::kGated) load_gates(segment, query, gates);
#pragma unroll
    for (int i = 0; i < Own::kVectors; ++i) {
      const uint4 gate = S::kGated ? transposed_over_lanes(gates[i]) : uint4{};
      const auto pair = [&](int j, u32 its_gates) {
        const float* sums = sums_ + 16 * i + 4 * j + 2 * query;
        return Ending<S>::pair(sums[0] * factor, sums[1] * factor, its_gates);
      };
      store_if(Own::holds(i) && !softmax_.is_padding(query), target + Own::column_of(i),
               transposed_over_lanes(
                   {pair(0, gate.x), pair(1, gate.y), pair(2, gate.z), pair(3, gate.w)}));
    }
  }

  __device__ __forceinline__ void store_partial(PartialQuery<S::kSize>& partial, int query,
                                                float factor, float total) const {
    float2* pairs =
        reinterpret_cast<float2*>(partial.values + S::part() * S::kColumns) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < S::kColumns / 8; ++i)
      pairs[4 * i] = {sums_[4 * i + 2 * query] * factor, sums_[4 * i + 2 * query + 1] * factor};
    if (threadIdx.x % 4 == 0 && S::part() == 0)
      partial.peak = softmax_.peaks[query], partial.total = total;
  }

  const PrefillTerms<S>& terms_;
  const Softmax<S>& softmax_;
  const float* const sums_;
};

}  // namespace graphpdl
