// The keys and values of some heads, from the prompts' latents, for `attention` to read.
//
// A head of a token takes kRope + kNope + kValue columns: the shared key, and then what `kv_up`
// makes of the latent. CTAs are persistent, and take *tiles* of 128 tokens by 128 rows of `kv_up`
// in turn. They touch no global memory before their wait. Config, from
// ops/latent_attention/expanded.py, also has kPassHeads, the page size kTargetPage, and the CTAs
// that an SM holds, kLeastCtas.
#pragma once

#include <graphpdl/latent_attention/rows.cuh>

namespace graphpdl {

template <class C>
class ExpandedTile {
  static constexpr int kStages = 3, kSteps = ceil_div(C::kRank, 64);
  static constexpr int kMade = C::kNope + C::kValue, kHead = C::kRope + kMade;
  static constexpr u32 kNone = ~0u;

 public:
  static constexpr int kThreads = 256, kSide = 128, kRows = C::kPassHeads * kMade;

  struct Shared {
    uint4 stages[kStages][2][kSide][8];  // Latents and weights, swizzled by a row's low three bits.
    u32 sources[kSide], targets[kSide];  // A token's slot in the cache, and its number in `heads`.
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  __device__ __forceinline__ ExpandedTile(Shared& shared, const Pages<C>& pages, const bf16* kv_up,
                                          bf16* heads, int first_row)
      : shared_(shared), pages_(pages), kv_up_(kv_up), heads_(heads), first_row_(first_row) {}

  // The whole CTA calls these three, in this order.
  __device__ __forceinline__ void find_tokens(int sequence, const int* target_table, int first,
                                              int length) const {
    __syncthreads();
    if (threadIdx.x < kSide) {
      const u32 position = least(first + threadIdx.x, length - 1);
      const auto page = pages_.page_of(sequence, position);
      const u32 target = __ldcg(target_table + position / C::kTargetPage) * C::kTargetPage +
                         position % C::kTargetPage;
      shared_.sources[threadIdx.x] = pages_.slot_in(page, position, 0);
      shared_.targets[threadIdx.x] = first + threadIdx.x < length ? target : kNone;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void multiply() {
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) load(step);
    copy_shared_keys();
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1);
      multiply(step % kStages);
    }
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int tile = i / 4, half = i / 2 % 2, group = i % 2;
      const int token = first_token() + 16 * tile + 8 * half + lane() / 4;
      const u32 row = first_row_ + first_weight() + 32 * group + lane() % 4 * 8;
      const auto pair = [&](int j) {
        const float* sums = sums_[tile][4 * group + j] + 2 * half;
        return to_bf16_pair(sums[0], sums[1]);
      };
      store_if(row < kRows && shared_.targets[token] != kNone,
               head_of(token, row / kMade) + C::kRope + row % kMade,
               {pair(0), pair(1), pair(2), pair(3)});
    }
  }

 private:
  static __device__ __forceinline__ u32 lane() { return threadIdx.x % 32; }
  // A warp has 32 tokens by 64 rows of the weights.
  static __device__ __forceinline__ u32 first_token() { return threadIdx.x / 64 * 32; }
  static __device__ __forceinline__ u32 first_weight() { return threadIdx.x / 32 % 2 * 64; }

  __device__ __forceinline__ bf16* head_of(int token, int head) const {
    return heads_ + (u64{shared_.targets[token]} * C::kPassHeads + head) * kHead;
  }

  // Each 32 rows of the weights are shuffled, so that a lane's sums are of eight adjacent ones.
  __device__ __forceinline__ void load(int step) const {
    const u32 own = threadIdx.x / 8, vector = 8 * step + threadIdx.x % 8;
    const u32 row = first_row_ + own % 8 / 2 * 8 + own / 8 * 2 + own % 2;
    const bool holds = C::kRank % 64 == 0 || vector < C::kRank / 8;
#pragma unroll
    for (int i = 0; i < kSide && step < kSteps; i += 32) {
      auto& [latents, weights] = shared_.stages[step % kStages];
      const u32 place = (threadIdx.x ^ own) % 8;
      copy_vector_or_zeros(&latents[own + i][place],
                           pages_.keys + (shared_.sources[own + i] + vector), holds);
      copy_vector_or_zeros(&weights[own + i][place], kv_up_ + ((row + i) * C::kRank + 8 * vector),
                           holds && (kRows % kSide == 0 || row + i < kRows));
    }
    close_copies();
  }

  __device__ __forceinline__ void multiply(int stage) {
    const auto& [latents, weights] = shared_.stages[stage];
    const u32 swizzle = lane() % 8 * 16;
    const u32 a = shared_address(&latents[first_token() + lane() % 16][lane() / 16]) ^ swizzle;
    const u32 row = first_weight() + lane() / 16 * 8 + lane() % 8;
    const u32 b = shared_address(&weights[row][lane() / 8 % 2]) ^ swizzle;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const Tile tokens[2] = {load_tile(a ^ 32 * k), load_tile((a ^ 32 * k) + 2048)};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const Tile rows = load_tile((b ^ 32 * k) + 2048 * n);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_tile(sums_[i / 2][2 * n + i % 2], tokens[i / 2],
                        {rows.quarters[i % 2 * 2], rows.quarters[i % 2 * 2 + 1]});
      }
    }
  }

  // For the heads that begin in this tile.
  __device__ __forceinline__ void copy_shared_keys() const {
    const int end = ceil_div(least(first_row_ + kSide, kRows), kMade);
#pragma unroll 1
    for (int head = ceil_div(first_row_, kMade); head < end; ++head)
      copy_columns<kSide, C::kRope, kThreads>(
          [&](int token) {
            return shared_.targets[token] == kNone ? nullptr : head_of(token, head);
          },
          [&](int token) {
            return reinterpret_cast<const bf16*>(pages_.keys + shared_.sources[token]) + C::kRank;
          });
  }

  Shared& shared_;
  const Pages<C>& pages_;
  const bf16* const kv_up_;
  bf16* const heads_;
  const int first_row_;
  float sums_[2][8][4] = {};
};

template <class Config>
__global__ void __launch_bounds__(ExpandedTile<Config>::kThreads, Config::kLeastCtas)
    latent_expand(uint4* latents, u32 page_count, u32 page_stride, u32 token_stride,
                  const Index<Config::kWideTables>* tables, int table_stride, int table_length,
                  const bf16* kv_up, int first_head, const int* lengths, int sequences,
                  const int* expanded_tables, int expanded_table_length, bf16* heads,
                  bool triggers) {
  using C = Config;
  using T = ExpandedTile<C>;
  extern __shared__ __align__(128) u8 memory[];
  auto& shared = *reinterpret_cast<typename T::Shared*>(memory);
  if (triggers) trigger();
  const Pages<C> pages{latents, nullptr, page_count,   page_stride, token_stride,
                       0,       tables,  table_stride, table_length};
  kv_up += first_head * (C::kNope + C::kValue) * C::kRank;

  wait();
  u32 number = blockIdx.x;  // Of this CTA's next tile, counted from the sequence's first.
  int their_length;         // Of 32 sequences, one in each lane.
#pragma unroll 1
  for (int sequence = 0; sequence < sequences; ++sequence) {
    if (sequence % 32 == 0)
      their_length = __ldcg(lengths + least(sequence + threadIdx.x % 32, sequences - 1));
    const int length = __shfl_sync(~0u, their_length, sequence % 32);
    const u32 across = ceil_div(length, T::kSide), tiles = across * ceil_div(T::kRows, T::kSide);
#pragma unroll 1
    for (; number < tiles; number += gridDim.x) {
      T tile(shared, pages, kv_up, heads, number / across * T::kSide);
      tile.find_tokens(sequence, expanded_tables + i64{sequence} * expanded_table_length,
                       number % across * T::kSide, length);
      tile.multiply();
      tile.store();
    }
    number -= tiles;
  }
}

}  // namespace graphpdl
