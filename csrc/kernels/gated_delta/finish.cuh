// The end of prefill, with a CTA for each row: the gated RMSNorm of y in place, zeros for padding,
// and the conv's state, which the chunks have read by now. It touches nothing before its wait.
#pragma once

#include <graphpdl/gated_delta/chunks.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 8)
    gated_delta_finish(const bf16* qkvz, i64 qkvz_stride, bf16* conv_state, i64 conv_stride,
                       int slot_count, const Index<C::kWidePositions>* positions,
                       i64 position_stride, const Index<C::kWideSlots>* slots, i64 slot_stride,
                       const Index<C::kWideStarts>* query_starts, int rows, int sequences,
                       const bf16* norm, float eps, bf16* y, i64 y_stride, bool triggers) {
  using namespace delta;
  using L = Layer<C>;
  constexpr int kLanes = 16, kAtOnce = C::kThreads / kLanes;  // Of a head, and heads of the CTA.
  constexpr int kBatch = least(ceil_div(L::kHeads, kAtOnce), 2);  // Loads in flight.
  const int row = blockIdx.x, column = threadIdx.x % kLanes * 8;
  const Batch<C> batch{positions, position_stride, slots,     slot_stride, query_starts,
                       rows,      sequences,       slot_count};
  qkvz += row * qkvz_stride, y += row * y_stride;
  if (triggers) trigger();
  wait();

  const int phase = batch.phase_at(row);
  const Sequence sequence =
      batch.find([&](int, const Sequence& each) { return each.begin <= row && row < each.end; });
  if (sequence.slot < 0 || phase < 0) {
    for (int i = threadIdx.x; i < L::kHeads * C::kValueSize / 8; i += C::kThreads)
      reinterpret_cast<uint4*>(y)[i] = {};
    return;
  }

  const bool has_columns = column < C::kValueSize;
  const uint4 gains = has_columns ? *reinterpret_cast<const uint4*>(norm + column) : uint4{};
  for (int first = 0; first < L::kHeads; first += kBatch * kAtOnce) {
    const auto offset_of = [&](int i) {
      const int head = first + i * kAtOnce + threadIdx.x / kLanes;
      return has_columns && head < L::kHeads ? head * C::kValueSize + column : kPadding;
    };
    uint4 mixed[kBatch] = {}, gates[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (const int at = offset_of(i); at >= 0)
        mixed[i] = load_vector(y + at), gates[i] = load_vector(qkvz + L::kChannels + at);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float v[8], squares = 0;
      widen(mixed[i], v);
      for (float value : v) squares = fmaf(value, value, squares);
      const float factor = rsqrtf(sum_over_lanes<kLanes>(squares) / C::kValueSize + eps);
      const auto finished = [&](int pair, u32 two_gains, u32 two_gates) {
        const float2 by = gated_gains(two_gains, two_gates);
        return to_bf16_pair(v[2 * pair] * factor * by.x, v[2 * pair + 1] * factor * by.y);
      };
      const int at = offset_of(i);
      store_if(at >= 0, y + at,
               {finished(0, gains.x, gates[i].x), finished(1, gains.y, gates[i].y),
                finished(2, gains.z, gates[i].z), finished(3, gains.w, gates[i].w)});
    }
  }

  const int entry = L::entry_of(phase);
  const auto replaces_it = [&](int later) {
    const int other = batch.phase_at(later);
    return other >= 0 && L::entry_of(other) == entry;
  };
  if (first_of(row + 1, sequence.end, replaces_it) < sequence.end) return;
  bf16* const kept = conv_state + sequence.slot * conv_stride + entry * L::kChannels;
  for (int channel = 8 * threadIdx.x; channel < L::kChannels; channel += 8 * C::kThreads)
    *reinterpret_cast<uint4*>(kept + channel) = load_vector(qkvz + channel);
}

}  // namespace graphpdl
