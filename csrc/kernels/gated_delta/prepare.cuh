// The part of prefill that needs no recurrent state: the conv, and each chunk's `Record`. A CTA has
// one chunk and one key head, with its value heads. It touches nothing before its wait.
// It never triggers: started early, the scan's few CTAs would crowd onto the first SMs to be free.
#pragma once

#include <graphpdl/gated_delta/chunks.cuh>

namespace graphpdl::delta {

// A chunk's tokens, after those that the conv sees before them.
template <class C>
struct Tokens {
  using L = Layer<C>;
  static constexpr int kEarlier = C::kWidth - 1;
  const bf16* inputs[kEarlier + kChunk];  // Rows of qkvz or of the ring. All may be read.
  int rows[kChunk], phases[kChunk];       // kPadding after the last token.

  // One warp calls it.
  __device__ __forceinline__ void find(const Batch<C>& batch, const Sequence& sequence,
                                       int first_row, const bf16* qkvz, i64 stride,
                                       const bf16* ring) {
    const int lane = threadIdx.x % 32, row = first_row + lane;
    const int phase = row < sequence.end ? batch.phase_at(row) : kPadding;
    const u32 real = __ballot_sync(~0u, phase >= 0), before = (1u << lane) - 1;
    const int token = phase >= 0 ? __popc(real & before) : __popc(real) + __popc(~real & before);
    rows[token] = phase >= 0 ? row : kPadding, phases[token] = phase;
    inputs[kEarlier + token] = qkvz + (phase >= 0 ? row : first_row) * stride;
    __syncwarp();

    const int reach = first_row - sequence.begin;
    const auto is_real = [&](int gap) { return batch.phase_at(first_row - 1 - gap) >= 0; };
    for (int back = 1, gap = -1; back <= kEarlier; ++back) {
      gap = first_of(gap + 1, reach, is_real);
      if (lane == 0)
        inputs[kEarlier - back] = gap < reach ? qkvz + (first_row - 1 - gap) * stride
                                              : ring + L::entry_of(phases[0], back) * L::kChannels;
    }
  }

  // The conv and SiLU of eight channels, for kCount tokens from `first` on.
  template <int kCount>
  __device__ __forceinline__ void convolve(uint4 (&results)[kCount], int first, int channel,
                                           const bf16* conv) const {
    uint4 window[kEarlier + kCount];
    u32 taps[4 * C::kWidth];
#pragma unroll
    for (int i = 0; i < kEarlier + kCount; ++i)
      window[i] = load_vector(inputs[first + i] + channel);
#pragma unroll
    for (int i = 0; i < C::kWidth; ++i) {
      const uint4 words = reinterpret_cast<const uint4*>(conv + channel * C::kWidth)[i];
      taps[4 * i] = words.x, taps[4 * i + 1] = words.y;
      taps[4 * i + 2] = words.z, taps[4 * i + 3] = words.w;
    }
#pragma unroll
    for (int token = 0; token < kCount; ++token) {
      const int phase = phases[first + token];
      float sums[8] = {}, values[8];
#pragma unroll
      for (int tap = 0; tap < C::kWidth; ++tap) {
        widen(window[token + tap], values);
        if (phase >= kEarlier - tap)
          for (int j = 0; j < 8; ++j)
            sums[j] = fmaf(values[j], value_at(taps, j * C::kWidth + tap), sums[j]);
      }
      for (float& sum : sums) sum = Silu::of(sum);
      results[token] = to_bf16(sums);
    }
  }
};

// The products of a chunk's queries (0) or keys (1) with its keys, and with themselves.
struct Products {
  float with_keys[2][kChunk][kChunk + 4];
  float squares[2][kChunk];
};

// A panel in shared memory. Its padding spreads the conv's stores over the banks.
using PaddedPanel = uint4[kChunk + 1];

// Each of four warps takes 16 queries or 16 keys.
template <class C>
__device__ __forceinline__ void multiply_by_keys(Products& products, const PaddedPanel* panels) {
  constexpr int kPanels = C::kKeySize / 8;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int part = warp / 2, first = warp % 2 * 16;
  const u32 own = tile_address(panels + part * kPanels, first, true);
  const u32 keys = tile_address(panels + kPanels, 0, false);
  float sums[4][4] = {}, squares[2][4] = {};
#pragma unroll
  for (int panel = 0; panel < kPanels; panel += 2) {
    const u32 further = panel * sizeof(PaddedPanel);
    const Tile a = load_tile(own + further);
    multiply_pair(sums[0], sums[1], a, load_tile(keys + further));
    multiply_pair(sums[2], sums[3], a, load_tile(keys + further + 16 * sizeof(uint4)));
    multiply_pair(squares[0], squares[1], a,
                  {a.quarters[0], a.quarters[2], a.quarters[1], a.quarters[3]});
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first + 8 * half + lane / 4;
    auto* pairs = reinterpret_cast<float2*>(products.with_keys[part][token]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[4 * i + lane % 4] = {sums[i][2 * half], sums[i][2 * half + 1]};
    if (lane / 8 == lane % 4)  // It holds the diagonal.
      products.squares[part][token] =
          lane / 4 % 2 ? squares[half][2 * half + 1] : squares[half][2 * half];
  }
}

// A lower log decay changes nothing in float32, and would cost the running sums their precision.
constexpr float kForgets = -40.f;

// A warp fills the record, with a lane for each token.
template <class C>
__device__ __forceinline__ void fill(Record& record, const Products& products, int row,
                                     float log_decay, float beta) {
  const int lane = threadIdx.x % 32;
  const auto of_token = [](float value, int token) { return __shfl_sync(~0u, value, token); };
#pragma unroll
  for (int gap = 1; gap < kChunk; gap *= 2)
    if (const float earlier = __shfl_up_sync(~0u, log_decay, gap); lane >= gap)
      log_decay += earlier;
  const float query_scale = inverse_length(products.squares[0][lane]) * Layer<C>::query_scale();
  const float key_scale = inverse_length(products.squares[1][lane]), decay = __expf(log_decay);
  record.key_read[lane] = decay * key_scale, record.query_read[lane] = decay * query_scale;
  record.key_write[lane] = __expf(of_token(log_decay, kChunk - 1) - log_decay) * key_scale;
  record.decay[lane] = decay, record.rows[lane] = row;

  // The lane's row of (I + tril(diag(beta) K Kᵀ, -1))⁻¹ diag(beta), for keys of length 1, by back
  // substitution. The decays between tokens factor out of the inverse.
  float scaled[kChunk];  // Each entry times its token's `key_scale`.
#pragma unroll
  for (int panel = kChunk / 8 - 1; panel >= 0; --panel) {
    float solve[8], scores[8];
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      const int token = 8 * panel + i;
      float later = 0;
#pragma unroll
      for (int other = kChunk - 1; other > token; --other)
        later = fmaf(scaled[other], products.with_keys[1][token][other], later);
      const float scale = of_token(key_scale, token);
      const float entry = of_token(beta, token) * fmaf(-scale, later, lane == token);
      const float between = __expf(log_decay - of_token(log_decay, token));
      const float score = products.with_keys[0][lane][token] * query_scale * scale;
      scaled[token] = entry * scale;
      solve[i] = token <= lane ? entry * between : 0;
      scores[i] = token <= lane ? score * between : 0;
    }
    record.solve[panel][lane] = to_bf16(solve), record.scores[panel][lane] = to_bf16(scores);
  }
}

}  // namespace graphpdl::delta

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kLeastCtas)
    gated_delta_prepare(const bf16* qkvz, i64 qkvz_stride, const bf16* ab, i64 ab_stride,
                        const bf16* conv_state, i64 conv_stride, int slot_count,
                        const Index<C::kWidePositions>* positions, i64 position_stride,
                        const Index<C::kWideSlots>* slots, i64 slot_stride,
                        const Index<C::kWideStarts>* query_starts, int rows, int sequences,
                        const bf16* conv, const float* a_log, const float* dt_bias,
                        delta::Panel* convolved, delta::Record* records) {
  using namespace delta;
  using L = Layer<C>;
  constexpr int kWarps = 4, kAtOnce = 4;  // A warp convolves so many panels, a lane so many tokens.
  constexpr int kKept = 2 * C::kKeySize / 8;
  static_assert(C::kThreads == 32 * kWarps);
  __shared__ Tokens<C> tokens;
  __shared__ PaddedPanel panels[kKept + kWarps * kAtOnce];  // Values only pass through the last.
  __shared__ __align__(16) Products products;
  const int chunk = blockIdx.x / C::kKeyHeads, first_head = blockIdx.x % C::kKeyHeads * C::kGroup;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Batch<C> batch{positions, position_stride, slots,     slot_stride, query_starts,
                       rows,      sequences,       slot_count};
  convolved += i64{blockIdx.x} * kHeadPanels<C>;
  wait();

  const Sequence sequence = batch.find([&](int, const Sequence& each) {
    return each.first_chunk <= chunk && chunk < each.first_chunk + each.chunks();
  });
  if (sequence.slot < 0) return;
  const int first_row = sequence.begin + (chunk - sequence.first_chunk) * kChunk;
  if (const i64 row = first_row + lane; row < sequence.end) {
    for (int panel = 8 * warp; panel < kHeadPanels<C>; panel += 8 * kWarps)  // A line each.
      early_prefetch(qkvz + row * qkvz_stride + L::channel(first_head, 8 * panel));
    if (warp < 2) early_prefetch(ab + row * ab_stride + warp * L::kHeads + first_head);
  }
  if (warp == 0)
    tokens.find(batch, sequence, first_row, qkvz, qkvz_stride,
                conv_state + sequence.slot * conv_stride);
  __syncthreads();

  for (int first = warp * kAtOnce; first < kHeadPanels<C>; first += kWarps * kAtOnce) {
    PaddedPanel* const staged = panels + (first < kKept ? first : kKept + warp * kAtOnce);
    const int panel = least(first + lane % kAtOnce, kHeadPanels<C> - 1), token = lane / 4 * kAtOnce;
    uint4 results[kAtOnce];
    tokens.convolve(results, token, L::channel(first_head, 8 * panel), conv);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) staged[lane % kAtOnce][token + i] = results[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i < kHeadPanels<C>) convolved[first + i][lane] = staged[i][lane];
    __syncwarp();
  }
  __syncthreads();
  multiply_by_keys<C>(products, panels);
  __syncthreads();

  for (int head = first_head + warp; head < first_head + C::kGroup; head += kWarps) {
    const int row = tokens.rows[lane];
    float log_decay = 0, beta = 0;
    if (row >= 0) {
      const bf16* a = ab + row * ab_stride + head;
      log_decay = log_decay_of(widen(*a), __expf(a_log[head]), dt_bias[head]);
      if (log_decay < kForgets || tokens.phases[lane] == 0) log_decay = kForgets;
      beta = beta_of(widen(a[L::kHeads]));
    }
    fill<C>(records[i64{chunk} * L::kHeads + head], products, row, log_decay, beta);
  }
}

}  // namespace graphpdl
