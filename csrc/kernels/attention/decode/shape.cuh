// How decode attention cuts up its work, and the shared memory that its warps meet in.
//
// Each row's context is cut into *chunks* of 16 keys, and all rows' chunks are laid end to end.
// Each *worker* takes an equal run of them (stream-K), so a long row is split among many workers
// and short ones share a worker. A worker's part of one row is a *segment*. A worker has a CTA for
// each *team*: a kv head, with up to eight query heads of its GQA group. So all heads of a token
// are read at about the same time. A CTA deals its chunks out to its warps in turn.
//
// Config, from ops/attention/decode.py, also has:
//   kWrites   the launch writes each row's key and value, which the row takes from shared memory;
//   kShares   other rows of the launch may write keys that a row attends to.
#pragma once

#include <graphpdl/attention/pages.cuh>

namespace graphpdl {

constexpr int kChunkKeys = 16, kMostRows = 512, kMostWorkers = 144;

// The workers that share a row.
struct Split {
  int first, count;
};

template <class Config>
struct DecodeShape : Config {
  using C = Config;
  using Position = Index<C::kWidePositions>;
  static constexpr bool kFp8 = kIs<typename C::Format, Fp8>;
  static constexpr int kThreads = 32 * C::kWarps;
  static constexpr int kCtaHeads = least(C::kGroup, 8);
  static constexpr int kGroupTeams = ceil_div(C::kGroup, 8);
  static constexpr int kRoundKeys = C::kWarps * kChunkKeys;

  using Head = u8[Pages<C>::kHeadBytes + 16];  // Padded, so that ldmatrix meets no bank conflict.
  struct Chunk {
    Head keys[kChunkKeys], values[kChunkKeys];
  };

  // One head's attention over some of the keys, not yet divided by its total.
  struct alignas(16) Partial {
    float values[C::kSize];
    float peak, total;
  };
  using Partials = Partial[kCtaHeads];
  static constexpr int kGathered = C::kWarps * C::kStages * sizeof(Chunk) / sizeof(Partials);

  struct Shared {
    union {
      Chunk rings[C::kWarps][C::kStages];
      Partials gathered[kGathered];  // Other workers', after the last chunk.
    };
    Partials partials[C::kWarps];
    bf16 queries[kCtaHeads][C::kSize + 8];  // In half precision if the cache is FP8.
    Head own[2];                            // The row's key and value.
    float frequencies[C::kSize / 2];
    int positions[kMostRows], starts[kMostRows + 1], bounds[kMostWorkers + 1];
    int share, first_row, last_row;
    Split splits[2];  // Of the first segment's row and the last one's.
    bool merges[2];
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  static __device__ __forceinline__ int worker() { return blockIdx.y; }
  static __device__ __forceinline__ int workers() { return gridDim.y; }
  static __device__ __forceinline__ int team() { return blockIdx.x; }
  static __device__ __forceinline__ int kv_head() { return blockIdx.x / kGroupTeams; }
  // Within its GQA group. A last team with too few queries repeats one, and does not store it.
  static __device__ __forceinline__ int first_query() {
    return blockIdx.x % kGroupTeams * kCtaHeads;
  }
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
};

// An index, read after the wait or else guessed before it.
template <bool kGuess, class T>
__device__ __forceinline__ T read_index(const T* index) {
  if constexpr (kGuess) return early_guess(index);
  return __ldcg(index);
}

}  // namespace graphpdl
