// The recurrence of prefill, a chunk at a time. A CTA has one sequence and some columns of one
// value head. It writes them to y before their norm, and touches nothing before its wait.
//
// All products are transposed. So a warp keeps 16 columns of the state as the accumulators of
// mma.sync, each result is the next product's first operand, and warps exchange nothing.
#pragma once

#include <graphpdl/gated_delta/chunks.cuh>

namespace graphpdl::delta {

template <class C>
struct Stage {
  static constexpr int kKeyPanels = C::kKeySize / 8, kValuePanels = C::kThreads / 16;
  Panel queries[kKeyPanels], keys[kKeyPanels], values[kValuePanels];
  Record record;
};

template <class C, int kBytes>
__device__ __forceinline__ void copy_by_cta(void* target, const void* source) {
  constexpr int kVectors = kBytes / 16;
#pragma unroll
  for (int first = 0; first < kVectors; first += C::kThreads)
    if (const int i = first + threadIdx.x; first + C::kThreads <= kVectors || i < kVectors)
      copy_vector(static_cast<uint4*>(target) + i, static_cast<const uint4*>(source) + i);
}

// Sixteen columns of sums, as the first operand of another product.
__device__ __forceinline__ Tile as_operand(const float (&left)[4], const float (&right)[4]) {
  return {to_bf16_pair(left[0], left[1]), to_bf16_pair(left[2], left[3]),
          to_bf16_pair(right[0], right[1]), to_bf16_pair(right[2], right[3])};
}

// A warp's 16 value columns by a chunk's tokens.
struct ByToken {
  float sums[kChunk / 8][4] = {};

  __device__ __forceinline__ Tile half(int index) const {
    return as_operand(sums[2 * index], sums[2 * index + 1]);
  }

  // Adds a × mᵀ, where `along` is the tile_address of the chunk's rows of m.
  __device__ __forceinline__ void add_product(const Tile& a, u32 along) {
    multiply_pair(sums[0], sums[1], a, load_tile(along));
    multiply_pair(sums[2], sums[3], a, load_tile(along + 16 * sizeof(uint4)));
  }

  // Adds a × mᵀ for a lower triangular m.
  __device__ __forceinline__ void add_causal(const ByToken& a, const Panel* m) {
    add_product(a.half(0), tile_address(m, 0, false));
    multiply_pair(sums[2], sums[3], a.half(1), load_tile(tile_address(m + 2, 16, false)));
  }

  __device__ __forceinline__ void scale(const float (&factors)[kChunk]) {
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i) {
      const float2 pair = reinterpret_cast<const float2*>(factors)[4 * i + threadIdx.x % 4];
      for (int j = 0; j < 4; ++j) sums[i][j] *= j % 2 ? pair.y : pair.x;
    }
  }

  __device__ __forceinline__ void subtract_from(const Panel* values) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Tile tile = load_tile_transposed(tile_address(values, 16 * half, false));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[2 * half + i / 4][i % 4];
        sum = value_at(tile.quarters, i) - sum;
      }
    }
  }

  __device__ __forceinline__ void store(bf16* y, i64 stride, const int (&rows)[kChunk]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i) {
      const u32 left = transposed(to_bf16_pair(sums[i][0], sums[i][1]));
      const u32 right = transposed(to_bf16_pair(sums[i][2], sums[i][3]));
      if (const int row = rows[8 * i + lane / 4]; row >= 0) {
        u32* const pairs = reinterpret_cast<u32*>(y + row * stride) + lane % 4;
        pairs[0] = left, pairs[4] = right;
      }
    }
  }
};

// A warp's 16 value columns by the key's.
template <class C>
struct Memory {
  static constexpr int kSteps = C::kKeySize / 16;
  float sums[2 * kSteps][4] = {};

  // Calls `action(held, stored)` for each value of this lane. `state` is at the warp's columns.
  template <class Action>
  __device__ __forceinline__ void with_stored(float* state, Action action) {
    const int lane = threadIdx.x % 32;
    state += lane % 4 * 2 * C::kValueSize + lane / 4;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      for (int j = 0; j < 4; ++j)
        action(sums[i][j], state[(8 * i + j % 2) * C::kValueSize + j / 2 * 8]);
  }

  // Takes in a chunk, and gives what its queries read.
  __device__ __forceinline__ ByToken advance(const Stage<C>& stage) {
    constexpr u32 kStep = 2 * sizeof(Panel);
    const Record& record = stage.record;
    ByToken recalled, answers, written;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Tile held = as_operand(sums[2 * step], sums[2 * step + 1]);
      recalled.add_product(held, tile_address(stage.keys, 0, false) + step * kStep);
      answers.add_product(held, tile_address(stage.queries, 0, false) + step * kStep);
    }
    recalled.scale(record.key_read);
    recalled.subtract_from(stage.values + threadIdx.x / 32 * 2);
    written.add_causal(recalled, record.solve);
    answers.scale(record.query_read);
    answers.add_causal(written, record.scores);

    written.scale(record.key_write);
    const float decay = record.decay[kChunk - 1];
    for (auto& four : sums)
      for (float& sum : four) sum *= decay;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Tile a = written.half(half);
      const u32 keys = tile_address(stage.keys, 16 * half, true);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        multiply_pair(sums[2 * step], sums[2 * step + 1], a,
                      load_tile_transposed(keys + step * kStep));
    }
    return answers;
  }
};

}  // namespace graphpdl::delta

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    gated_delta_scan(const delta::Panel* convolved, const delta::Record* records, float* state,
                     i64 state_stride, int slot_count, const Index<C::kWidePositions>* positions,
                     i64 position_stride, const Index<C::kWideSlots>* slots, i64 slot_stride,
                     const Index<C::kWideStarts>* query_starts, int rows, int sequences, bf16* y,
                     i64 y_stride, bool triggers) {
  using namespace delta;
  using L = Layer<C>;
  using S = Stage<C>;
  constexpr int kColumns = 8 * S::kValuePanels, kParts = C::kValueSize / kColumns;
  static_assert(C::kStages * sizeof(S) == C::kSharedBytes);
  extern __shared__ __align__(128) uint4 shared[];
  S* const ring = reinterpret_cast<S*>(shared);
  const int own = blockIdx.x / (L::kHeads * kParts), head = blockIdx.x / kParts % L::kHeads;
  const int first_column = blockIdx.x % kParts * kColumns;
  const int column = first_column + threadIdx.x / 32 * 16;
  const Batch<C> batch{positions, position_stride, slots,     slot_stride, query_starts,
                       rows,      sequences,       slot_count};
  wait();

  const Sequence sequence = batch.find([&](int index, const Sequence&) { return index == own; });
  if (sequence.slot < 0) return;
  const int first_row =
      first_of(sequence.begin, sequence.end, [&](int row) { return batch.phase_at(row) >= 0; });
  if (first_row == sequence.end) return;

  const int chunks = sequence.chunks();
  const auto load = [&](int index) {
    if (index < chunks) {
      const i64 chunk = sequence.first_chunk + index;
      const Panel* panels = convolved + (chunk * C::kKeyHeads + head / C::kGroup) * kHeadPanels<C>;
      const int values = 2 * C::kKeySize + head % C::kGroup * C::kValueSize + first_column;
      S& stage = ring[index % C::kStages];
      copy_by_cta<C, 2 * sizeof(S::keys)>(&stage, panels);
      copy_by_cta<C, sizeof(S::values)>(stage.values, panels + values / 8);
      copy_by_cta<C, sizeof(Record)>(&stage.record, records + chunk * L::kHeads + head);
    }
    close_copies();
  };
  for (int index = 0; index < C::kStages - 1; ++index) load(index);
  state += sequence.slot * state_stride + head * L::kStateSize + column;
  Memory<C> memory;
  if (batch.phase_at(first_row) > 0)
    memory.with_stored(state, [](float& held, float& stored) { held = __ldcg(&stored); });

  for (int index = 0; index < chunks; ++index) {
    await_copies<C::kStages - 2>();
    __syncthreads();
    load(index + C::kStages - 1);
    const S& stage = ring[index % C::kStages];
    memory.advance(stage).store(y + head * C::kValueSize + column, y_stride, stage.record.rows);
  }
  if (triggers) trigger();
  memory.with_stored(state, [](float& held, float& stored) { stored = held; });
}

}  // namespace graphpdl
