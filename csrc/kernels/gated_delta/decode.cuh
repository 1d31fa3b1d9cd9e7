// One token of a Gated DeltaNet layer. A CTA has one row and one value head, whose state it holds
// in registers: each warp some of its rows, and each lane four columns.
//
// Before its wait it loads the weights, and prefetches the states of the slot that it guesses.
// After the wait it loads those at once, and again if the guess was wrong.
// Config has what layer.cuh lists, and:
//   kHidden   if not 0, `ab` is the layer's input, of so many columns, and a and b are its products
//             with two rows of `ab_weight`;
//   kNormed   that input first gets an RMSNorm, with the gain `ab_norm`;
//   kEarly    all constants are Weights. Otherwise they are loaded after the wait.
#pragma once

#include <graphpdl/gated_delta/layer.cuh>

namespace graphpdl::delta {

// Which states a row advances, and from where. Both are kPadding if either is.
struct Place {
  int slot, phase;
};

// Two adjacent columns of qkvz. Those of the query, the key and the value pass through the conv,
// and those of the gate meet the norm's gains.
template <class C>
struct ColumnPair {
  using L = Layer<C>;
  static constexpr int kConvolved = C::kKeySize + C::kValueSize / 2;
  static constexpr int kCount = kConvolved + C::kValueSize / 2;
  static_assert(kCount <= C::kThreads);

  int column;
  u32 weights[C::kWidth];  // The first column's taps and then the second's, or the two gains.
  u32 inputs[C::kWidth];   // By how many tokens back they are.

  static __device__ __forceinline__ bool is_gate() { return threadIdx.x >= kConvolved; }
  static __device__ __forceinline__ int gate_index() {
    return 2 * (least(threadIdx.x, kCount - 1) - kConvolved);
  }

  __device__ __forceinline__ explicit ColumnPair(int head)
      : column(is_gate() ? L::kChannels + head * C::kValueSize + gate_index()
                         : L::channel(head, 2 * threadIdx.x)) {}

  __device__ __forceinline__ void load_weights(const bf16* conv, const bf16* norm) {
    const bf16* source = is_gate() ? norm + gate_index() : conv + column * C::kWidth;
#pragma unroll
    for (int i = 0; i < C::kWidth; ++i)
      weights[i] = early_load(reinterpret_cast<const u32*>(source) + (is_gate() ? 0 : i));
  }

  __device__ __forceinline__ void load_token(const bf16* row) {
    inputs[0] = __ldcg(reinterpret_cast<const u32*>(row + column));
  }

  __device__ __forceinline__ u32* in_ring(bf16* ring, int phase, int back) const {
    return reinterpret_cast<u32*>(ring + (L::entry_of(phase, back) * L::kChannels + column));
  }

  __device__ __forceinline__ void load_earlier(bf16* ring, int phase) {
#pragma unroll
    for (int back = 1; back < C::kWidth; ++back)
      inputs[back] = phase >= back && !is_gate() ? __ldcg(in_ring(ring, phase, back)) : 0;
  }

  __device__ __forceinline__ float2 activated() const {
    if (is_gate()) return gated_gains(weights[0], inputs[0]);
    float2 sums = {0, 0};
#pragma unroll
    for (int tap = 0; tap < C::kWidth; ++tap) {
      const u32 pair = inputs[C::kWidth - 1 - tap];
      sums.x = fmaf(low_of(pair), value_at(weights, tap), sums.x);
      sums.y = fmaf(high_of(pair), value_at(weights, C::kWidth + tap), sums.y);
    }
    return {rounded(Silu::of(sums.x)), rounded(Silu::of(sums.y))};
  }
};

// A head's a and b: as they are given, or by the arithmetic of `linear`.
template <class C>
struct Projection {
  static constexpr int kVectors = C::kHidden / 8, kOwn = ceil_div(kVectors, C::kThreads);
  static constexpr int kWarps = C::kThreads / 32, kHeads = Layer<C>::kHeads;

  struct Shared {
    uint4 a[most(kVectors, 1)], b[most(kVectors, 1)], gain[C::kNormed ? kVectors : 1];
    float4 sums[kWarps];  // Of a, of b and of the input's squares.
  };

  Shared& shared;
  int head;
  uint4 x[most(kOwn, 1)];
  bf16 given[2];

  // A thread reads back only the weights that it has stored, so they need no barrier.
  template <class Action>
  static __device__ __forceinline__ void for_each_own(Action action) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (const int vector = threadIdx.x + i * C::kThreads;
          (i + 1) * C::kThreads <= kVectors || vector < kVectors)
        action(i, vector);
  }

  __device__ __forceinline__ void load_weights(const bf16* weight, const bf16* gain) {
    uint4 held[most(kOwn, 1)][3];
    for_each_own([&](int i, int vector) {
      held[i][0] = early_load_vector(weight + head * C::kHidden + 8 * vector);
      held[i][1] = early_load_vector(weight + (kHeads + head) * C::kHidden + 8 * vector);
      if (C::kNormed) held[i][2] = early_load_vector(gain + 8 * vector);
    });
    for_each_own([&](int i, int vector) {
      shared.a[vector] = held[i][0], shared.b[vector] = held[i][1];
      if (C::kNormed) shared.gain[vector] = held[i][2];
    });
  }

  __device__ __forceinline__ void load(const bf16* row) {
    for_each_own([&](int i, int vector) { x[i] = load_vector(row + 8 * vector); });
    if (!C::kHidden) given[0] = load_value(row + head), given[1] = load_value(row + kHeads + head);
  }

  __device__ __forceinline__ void multiply() {
    if (!C::kHidden) return;
    float a = 0, b = 0, squares = 0;
    for_each_own([&](int i, int vector) {
      float values[8], factors[8];
      widen(x[i], values);
      if (C::kNormed) {
        widen(shared.gain[vector], factors);
        for (int j = 0; j < 8; ++j) {
          squares = fmaf(values[j], values[j], squares);
          values[j] *= factors[j];
        }
        widen(to_bf16(values), values);
      }
      widen(shared.a[vector], factors);
      for (int j = 0; j < 8; ++j) a = fmaf(values[j], factors[j], a);
      widen(shared.b[vector], factors);
      for (int j = 0; j < 8; ++j) b = fmaf(values[j], factors[j], b);
    });
    const float4 sums = {sum_over_lanes<32>(a), sum_over_lanes<32>(b),
                         C::kNormed ? sum_over_lanes<32>(squares) : 0, 0};
    if (threadIdx.x % 32 == 0) shared.sums[threadIdx.x / 32] = sums;
  }

  // Whole warps call it, after a barrier.
  __device__ __forceinline__ float2 result(float eps) const {
    if (!C::kHidden) return {widen(given[0]), widen(given[1])};
    const float4 part = shared.sums[threadIdx.x % kWarps];
    const float a = sum_over_lanes<kWarps>(part.x), b = sum_over_lanes<kWarps>(part.y);
    const float squares = sum_over_lanes<kWarps>(part.z);
    const float factor = C::kNormed ? rsqrtf(squares / most(C::kHidden, 1) + eps) : 1.f;
    return {rounded(a * factor), rounded(b * factor)};
  }
};

__device__ __forceinline__ float4 times(float factor, const float4& v) {
  return {factor * v.x, factor * v.y, factor * v.z, factor * v.w};
}

// factor × v + addend
__device__ __forceinline__ float4 plus_times(const float4& addend, float factor, const float4& v) {
  return {fmaf(factor, v.x, addend.x), fmaf(factor, v.y, addend.y), fmaf(factor, v.z, addend.z),
          fmaf(factor, v.w, addend.w)};
}

// Over the warp.
__device__ __forceinline__ float dot(const float4& a, const float4& b) {
  return sum_over_lanes<32>(fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w));
}

template <int kWarps>
__device__ __forceinline__ float4 sum_of(const float4 (&parts)[kWarps][32], int lane) {
  float4 sum = parts[0][lane];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum = plus_times(sum, 1.f, parts[warp][lane]);
  return sum;
}

}  // namespace graphpdl::delta

namespace graphpdl {

// With 112 registers it leaves room for a CTA of `linear` and its spare warps.
template <class C>
__global__ void __maxnreg__(112)
    gated_delta(const bf16* qkvz, i64 qkvz_stride, const bf16* ab, i64 ab_stride, bf16* conv_state,
                i64 conv_stride, float* state, i64 state_stride, int slot_count,
                const Index<C::kWidePositions>* positions, i64 position_stride,
                const Index<C::kWideSlots>* slots, i64 slot_stride, const bf16* conv,
                const float* a_log, const float* dt_bias, const bf16* norm, float eps,
                const bf16* ab_weight, const bf16* ab_norm, bf16* y, i64 y_stride,
                int trigger_phase) {
  using namespace delta;
  using L = Layer<C>;
  using Pair = ColumnPair<C>;
  constexpr int kWarps = C::kThreads / 32, kRows = C::kKeySize / kWarps;
  __shared__ typename Projection<C>::Shared projected;
  __shared__ __align__(16) float2 token[C::kThreads];  // Query, key, value and gated gains.
  __shared__ float4 by_key[kWarps][32], by_query[kWarps][32];
  __shared__ float rate, bias;
  if (trigger_phase == 0) trigger();

  const int row = blockIdx.x / L::kHeads, head = blockIdx.x % L::kHeads;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const bool has_columns = C::kValueSize == 128 || 4 * lane < C::kValueSize;
  positions += row * position_stride, slots += row * slot_stride;
  const auto place_of = [&](Index<C::kWideSlots> slot, Index<C::kWidePositions> position) {
    const Place place = {checked_slot(slot, slot_count), L::phase_of(position)};
    return place.slot < 0 || place.phase < 0 ? Place{kPadding, kPadding} : place;
  };
  Place place;
  bf16* ring;
  float4* stored;  // This thread's first values of the state.
  const auto move_to = [&](Place other) {
    place = other, ring = conv_state + place.slot * conv_stride;
    const int first =
        head * L::kStateSize + warp * kRows * C::kValueSize + (has_columns ? 4 * lane : 0);
    stored = reinterpret_cast<float4*>(state + place.slot * state_stride + first);
  };
  const auto store_result = [&](const float4& v) {
    if (warp == 0 && has_columns)
      reinterpret_cast<uint2*>(y + row * y_stride + head * C::kValueSize)[lane] = {
          to_bf16_pair(v.x, v.y), to_bf16_pair(v.z, v.w)};
  };

  Pair pair(head);
  Projection<C> projection{projected, head};
  const auto load_weights = [&] {
    pair.load_weights(conv, norm);
    projection.load_weights(ab_weight, ab_norm);
    if (threadIdx.x == 0)
      rate = __expf(early_load(a_log + head)), bias = early_load(dt_bias + head);
  };
  move_to(place_of(early_guess(slots), early_guess(positions)));
  if (place.phase > 0) {
    // The eight lanes of a line share out its rows.
    for (int i = lane % 8; i < kRows; i += 8) early_prefetch(stored + i * C::kValueSize / 4);
    if (const int back = lane % 8; back > 0 && back < C::kWidth && !pair.is_gate())
      early_prefetch(pair.in_ring(ring, place.phase, back));
  }
  if (C::kEarly) load_weights();

  wait();
  if (trigger_phase == 1) trigger();
  if (!C::kEarly) load_weights();
  projection.load(ab + row * ab_stride);
  pair.load_token(qkvz + row * qkvz_stride);
  const auto slot = __ldcg(slots);
  const auto position = __ldcg(positions);
  float4 memory[kRows];
  const auto load_states = [&] {
    pair.load_earlier(ring, place.phase);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      memory[i] = place.phase > 0 ? __ldcg(stored + i * C::kValueSize / 4) : float4{};
  };
  load_states();
  if (const Place stated = place_of(slot, position);
      stated.slot != place.slot || stated.phase != place.phase)
    move_to(stated), load_states();
  if (place.slot < 0) return store_result({});

  projection.multiply();
  token[threadIdx.x] = pair.activated();
  if (threadIdx.x < C::kKeySize ? head % C::kGroup == 0 : !pair.is_gate())
    *pair.in_ring(ring, place.phase, 0) = pair.inputs[0];
  __syncthreads();

  // The old state meets the key and the query in one pass. Their L2 norms are applied afterwards.
  const auto* const query = reinterpret_cast<const float*>(token);
  const float *const key = query + C::kKeySize, *const value = key + C::kKeySize;
  const auto own_four = [&](const float* values, int size) {
    return 4 * lane < size ? reinterpret_cast<const float4*>(values)[lane] : float4{};
  };
  const auto dot_of = [&](const float* a, const float* b) {
    return dot(own_four(a, C::kKeySize), own_four(b, C::kKeySize));
  };
  const float key_scale = inverse_length(dot_of(key, key));
  const float2 a_and_b = projection.result(eps);
  const float decay = __expf(log_decay_of(a_and_b.x, rate, bias)), beta = beta_of(a_and_b.y);
  float4 recalled = {}, answered = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    recalled = plus_times(recalled, key[warp * kRows + i], memory[i]);
    answered = plus_times(answered, query[warp * kRows + i], memory[i]);
  }
  by_key[warp][lane] = recalled, by_query[warp][lane] = answered;
  __syncthreads();
  if (trigger_phase == 2) trigger();

  const float4 error =
      plus_times(own_four(value, C::kValueSize), -decay * key_scale, sum_of(by_key, lane));
  const float4 change = times(beta * key_scale, error);
  __syncwarp();  // Or the compiler loads the key beside those sums, and runs out of registers.
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    if (has_columns)
      stored[i * C::kValueSize / 4] =
          plus_times(times(decay, memory[i]), key[warp * kRows + i], change);

  if (warp == 0) {
    float4 o = plus_times(times(decay, sum_of(by_query, lane)), dot_of(query, key), change);
    o = times(inverse_length(dot_of(query, query)) * L::query_scale(), o);
    o = has_columns ? float4{rounded(o.x), rounded(o.y), rounded(o.z), rounded(o.w)} : float4{};
    o = times(rsqrtf(dot(o, o) / C::kValueSize + eps), o);
    const float4 gains = own_four(value + C::kValueSize, C::kValueSize);
    store_result({o.x * gains.x, o.y * gains.y, o.z * gains.z, o.w * gains.w});
  }
  if (trigger_phase == 3) trigger();
}

}  // namespace graphpdl
