// How decode attention cuts up its work, and the shared memory that its warps meet in.
//
// Each row's context is cut into *chunks* of 16 keys, and all rows' chunks are laid end to end.
// Each *worker* takes an equal run of them (stream-K), so a long row is split among many workers
// and short ones share a worker. A worker's part of one row is a *segment*. A worker has a cluster
// for each *team*: a kv head, with up to kMostHeads query heads of its GQA group. So all heads of
// a token are read at about the same time. A cluster deals its chunks out to its warps in turn. It
// has one CTA unless the rows are few and the card is a Hopper: it then merges through DSMEM,
// several times faster than workers do. The two warps that share a wide head count as one here.
//
// Config, from ops/attention/decode_heuristics.py, also has:
//   kWrites   the launch writes each row's key and value, which the row takes from shared memory;
//   kShares   other rows of the launch may write keys that a row attends to;
//   kSplits   a row may be split or share a worker; without it the kernel is smaller, and quicker;
//   kBeyond   a warp's chunks past its ring that a brief row sends to L2 before the wait;
//   kBallast  spare warps, which exit at once. As in `linear`, they keep two CTAs off one SM.
#pragma once

#include <graphpdl/attention/pages.cuh>
#include <graphpdl/attention/parts.cuh>
#include <graphpdl/attention/swizzle.cuh>
#include <graphpdl/common/maybe.cuh>

namespace graphpdl {

constexpr int kChunkKeys = 16, kMostWorkers = 144;

// The workers that share a row.
struct Split {
  int first, count;
};

template <class Config>
struct DecodeShape : Config, SwizzledHeads<Pages<Config>::kHeadBytes / parts_of(Config::kSize)> {
  using C = Config;
  using Position = Index<C::kWidePositions>;
  using WritePosition = Index<C::kWideWrites>;
  static constexpr bool kFp8 = kIs<typename C::Format, Fp8>;
  // A row writes elsewhere than at its position, which is the last key that it sees.
  static constexpr bool kWritesApart = C::kWrites && C::kGivenWrites;
  static constexpr int kThreads = 32 * C::kWarps;
  static constexpr int kCtaHeads = least(C::kGroup, C::kMostHeads);
  static constexpr int kGroupTeams = ceil_div(C::kGroup, C::kMostHeads);
  static constexpr int kParts = parts_of(C::kSize), kColumns = C::kSize / kParts;
  static constexpr int kStreams = C::kWarps / kParts;  // Warps, or pairs of them.
  static constexpr int kRoundKeys = C::kCluster * kStreams * kChunkKeys;

  using Head = typename DecodeShape::SwizzledHeads::Head;  // Or a part of one.
  struct Chunk {
    Head keys[kChunkKeys], values[kChunkKeys];
  };

  // One head's attention over some of the keys, not yet divided by its total.
  struct alignas(16) Partial {
    float values[C::kSize];
    float peak, total;
  };
  using Partials = Partial[kCtaHeads];

  // The same for the quads that one CTA of a cluster merges, each with its peak and total.
  static constexpr int kQuads = kCtaHeads * C::kSize / 4, kOwned = ceil_div(kQuads, C::kCluster);
  struct Slice {
    float4 values[kOwned];
    float2 weights[kOwned];
  };
  static constexpr int kGathered = C::kWarps * C::kStages * sizeof(Chunk) / sizeof(Slice);

  struct Shared {
    union {
      Chunk rings[C::kWarps][C::kStages];
      Slice gathered[kGathered];  // Other workers', after the last chunk.
    };
    Head own[2 * kParts];                   // The row's key and value, not swizzled.
    Partials partials[kStreams];            // Until they are written, pairs meet here.
    bf16 queries[kCtaHeads][C::kSize + 8];  // In half precision if the cache is FP8.
    float frequencies[C::kSize / 2];
    int positions[(1 + kWritesApart) * C::kMostRows];  // And then the write positions.
    int starts[C::kMostRows + 1], bounds[kMostWorkers + 1];
    int share, first_row, last_row;
    Split splits[2];  // Of the first segment's row and the last one's.
    bool merges[2];
    Barrier inbox_filled;
    Slice inbox[C::kCluster];  // Only a cluster has room for it.
  };
  static_assert(sizeof(Shared) - (C::kCluster == 1) * sizeof(Slice) <= C::kSharedBytes);

  static __device__ __forceinline__ PairMeeting meeting(Shared& shared, int warp) {
    float* rooms = shared.partials[warp / 2][0].values;
    return {rooms + 128 * (warp % 2), rooms + 128 * (1 - warp % 2), 1u + warp / 2};
  }

  static __device__ __forceinline__ int worker() { return blockIdx.y / C::kCluster; }
  static __device__ __forceinline__ int workers() { return gridDim.y / C::kCluster; }
  static __device__ __forceinline__ int rank() { return blockIdx.y % C::kCluster; }
  static __device__ __forceinline__ int team() { return blockIdx.x; }
  static __device__ __forceinline__ int kv_head() { return blockIdx.x / kGroupTeams; }
  // Within its GQA group. A last team with too few queries repeats one, and does not store it.
  static __device__ __forceinline__ int first_query() {
    return blockIdx.x % kGroupTeams * kCtaHeads;
  }
  // How far into its worker's keys a warp begins.
  static __device__ __forceinline__ int first_key_of(int warp) {
    return (warp / kParts * C::kCluster + rank()) * kChunkKeys;
  }
  static __device__ __forceinline__ int part() { return threadIdx.x / 32 % kParts; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
};

// A tensor with a value, or a run of them, for each row.
template <class T>
struct ByRow {
  const T* values;
  i64 stride;

  __device__ __forceinline__ const T* of(int row) const { return values + row * stride; }
};

// An index, read after the wait or else guessed before it.
template <bool kGuess, class T>
__device__ __forceinline__ T read_index(const T* index) {
  if constexpr (kGuess) return early_guess(index);
  return __ldcg(index);
}

}  // namespace graphpdl
