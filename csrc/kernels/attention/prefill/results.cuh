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
        store_result(segment, query, v_scale * reciprocal(total));
      else if (Own::index(query) < segment.tile.count)
        store_partial(terms_.partials[segment.partial * S::kTileQueries + Own::index(query)], query,
                      v_scale, total);
    }
  }

 private:
  using Own = OwnQueries<S>;

  __device__ __forceinline__ void store_result(const Segment& segment, int query,
                                               float factor) const {
    bf16* target = terms_.y + Queries<S>::offset(segment.tile.first + Own::index(query),
                                                 segment.kv_head, terms_.y_stride);
#pragma unroll
    for (int i = 0; i < Own::kVectors; ++i) {
      const auto pair = [&](int j) {
        const float* sums = sums_ + 16 * i + 4 * j + 2 * query;
        return to_bf16_pair(sums[0] * factor, sums[1] * factor);
      };
      store_if(Own::holds(i) && !softmax_.is_padding(query), target + Own::column_of(i),
               transposed_over_lanes({pair(0), pair(1), pair(2), pair(3)}));
    }
  }

  __device__ __forceinline__ void store_partial(PartialQuery<S::kSize>& partial, int query,
                                                float factor, float total) const {
    float2* pairs = reinterpret_cast<float2*>(partial.values) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < S::kSize / 8; ++i)
      pairs[4 * i] = {sums_[4 * i + 2 * query] * factor, sums_[4 * i + 2 * query + 1] * factor};
    if (threadIdx.x % 4 == 0) partial.peak = softmax_.peaks[query], partial.total = total;
  }

  const PrefillTerms<S>& terms_;
  const Softmax<S>& softmax_;
  const float* const sums_;
};

}  // namespace graphpdl
