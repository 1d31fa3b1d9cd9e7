// How a CTA of moe_gate_up or moe_down streams its share of the chosen experts' weights.
//
// A *unit* is a tile of 16 rows of one run's expert: when gated, 8 gate rows and their 8 up rows.
// Units are dealt to the CTAs round-robin. There are at least as many CTAs as tiles, so a CTA has
// at most one unit of a run. A *task* is one of a unit's kParts split-K parts, and tasks are dealt
// to the warps round-robin. A warp loads one chunk at a time by TMA, into a buffer of its own.
//
// Each (pair, part) has its own sums, so a token's bits do not depend on the other tokens' routing.
#pragma once

#include <graphpdl/common/epilogue.cuh>
#include <graphpdl/moe/chunk.cuh>
#include <graphpdl/moe/schedule.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// These change time and never values.
struct ExpertPacing {
  float trigger_share;  // Trigger once this share of the tasks is done,
  int trigger_lead;     // less this many. Below zero, moe_down triggers before its wait.
  float early_share;    // Of the tasks, whose first chunks are issued before the wait,
  int most_early;       // up to this many,
  int early_cycles;     // this far apart: a burst would hold up the kernel that is still running.
};

template <class C>
struct ExpertMemory {
  static constexpr int kPairs = Schedule<C>::kPairs;
  u8 chunks[C::kWarps][C::kPieces * kPieceBytes];
  float sums[kPairs][C::kParts][kChunkRows];
  Schedule<C> schedule;
  Barrier filled[C::kWarps];
};

template <class C>
class ExpertStream {
 public:
  static constexpr int kTiles = C::kRows / kChunkRows;
  static_assert(C::kCtas >= kTiles);

  struct Unit {
    int tile, start, end;  // Its run's places in the schedule.
  };

  __device__ __forceinline__ ExpertStream(ExpertMemory<C>& memory, const TensorMap& map,
                                          const float* scales)
      : memory_(memory),
        schedule_(memory.schedule),
        map_(map),
        scales_(scales),
        warp_(uniform(threadIdx.x / 32)) {
    if (threadIdx.x == 0) early_prefetch_map(map);
    if (threadIdx.x % 32 == 0) memory.filled[warp_].init(1);
    publish_barriers();
    __syncwarp();
  }

  __device__ __forceinline__ int units() const {
    return u32(schedule_.runs() * kTiles + C::kCtas - 1 - blockIdx.x) / C::kCtas;
  }

  __device__ __forceinline__ Unit unit(u32 index) const {
    const u32 number = index * C::kCtas + blockIdx.x;
    const int run = number / kTiles;
    return {int(number % kTiles), schedule_.start(run), schedule_.start(run + 1)};
  }

  // The tasks that are done when the CTA triggers.
  __device__ __forceinline__ int trigger_point(const ExpertPacing& pacing) const {
    return int(pacing.trigger_share * (units() * C::kParts)) - pacing.trigger_lead;
  }

  // Loaded only with their chunk, scales would come from memory and last of all. The last warps
  // prefetch both ends of the scales of each half of each unit.
  __device__ __forceinline__ void prefetch_scales() const {
    if constexpr (C::kScaleRows > 0) {
#pragma unroll 1
      for (int i = 32 * C::kWarps - 1 - threadIdx.x; i < 4 * units(); i += 32 * C::kWarps) {
        const Unit its = unit(i / 4);
        early_prefetch(scale_of(schedule_.expert_at(its.start), first_row(its.tile, i % 2),
                                i / 2 % 2 * C::kScaleColumns));
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void prefetch_biases(const bf16* biases) const {
    if constexpr (C::kHasBias) {
#pragma unroll 1
      for (int i = 32 * C::kWarps - 1 - threadIdx.x; i < 2 * units(); i += 32 * C::kWarps) {
        const Unit its = unit(i / 2);
        early_prefetch(biases + i64{schedule_.expert_at(its.start)} * C::kRows +
                       first_row(its.tile, i % 2));
      }
      __syncwarp();
    }
  }

  // Ahead of the wait and of `run`, issues the first chunks of the first tasks, which must be of a
  // Weight. A warp's first goes to its buffer, and any others to L2.
  __device__ __forceinline__ void start_early(const ExpertPacing& pacing) {
    const int tasks = least(pacing.early_share * (units() * C::kParts), pacing.most_early);
    const u32 began = clock();
#pragma unroll 1
    for (int task = warp_; task < tasks; task += C::kWarps) {
      const Unit its = unit(task / C::kParts);
      const int chunk = task % C::kParts * kPartChunks;
      while (u32(clock()) - began < task * pacing.early_cycles) continue;
      __syncwarp();
      requested_ ? prefetch(its, chunk) : request(its, chunk);
      requested_ = true;
    }
  }

  // Fills the sums. Pair p meets row p / kPairsPerRow of `activations`. The whole CTA calls it.
  template <int kPairsPerRow>
  __device__ __forceinline__ void run(const bf16* activations, i64 stride,
                                      const ExpertPacing& pacing) {
    const int tasks = units() * C::kParts;
    const int trigger_at = trigger_point(pacing);
    if (trigger_at <= 0) trigger();
#pragma unroll 1
    for (int task = warp_; task < tasks; task += C::kWarps) {
      const Unit its = unit(task / C::kParts);
      const int part = task % C::kParts;
#pragma unroll 1
      for (int step = 0; step < kPartChunks; ++step, ++copies_) {
        const int chunk = part * kPartChunks + step;
        if (kChunks % kPartChunks && chunk >= kChunks) break;
        if (!requested_) request(its, chunk);
        requested_ = false;

        // A load takes as long as the chunk, so the next rows' loads start before they are needed.
        const auto fetch = [&](int first) {
          const int place = first + Product::side();
          const int row = schedule_.pair_at(least(place, its.end - 1)) / kPairsPerRow;
          Product product;
          product.fetch(activations + row * stride, place < its.end, chunk);
          return product;
        };
        Product next = fetch(its.start);
#pragma unroll 1
        for (int place = its.start; place < its.end; place += Product::kSides) {
          Product product = next;
          if (C::kTokens > Product::kSides) next = fetch(place + Product::kSides);
          product.quantize();
          memory_.filled[warp_].await(copies_);
          keep(product.multiply(memory_.chunks[warp_], chunk_scales_), place, its.end, part, step);
          if (C::kTokens == 1) break;
        }
        __syncwarp();
      }
      if (task + 1 >= trigger_at) trigger();
    }
  }

  __device__ __forceinline__ float total(int pair, int row) const {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) sum += memory_.sums[pair][part][row];
    return sum;
  }

 private:
  using Product = ChunkProduct<C>;
  static constexpr int kChunks = ceil_div(C::kColumns, C::kPieces* Product::kPieceColumns);
  static constexpr int kPartChunks = ceil_div(kChunks, C::kParts);
  static constexpr int kBoxes = C::Activation::kHalves;  // In a piece.
  static_assert((C::kParts - 1) * kPartChunks < kChunks, "no part may be empty");

  // Where the upper or lower eight rows of a tile start in an expert's matrix.
  static __device__ __forceinline__ int first_row(int tile, int half) {
    return kBoxes == 2 ? half * (C::kRows / 2) + 8 * tile : kChunkRows * tile + 8 * half;
  }

  // One lane calls `visit(offset in the buffer, row, byte)` for each box of a chunk.
  template <class Visit>
  static __device__ __forceinline__ void for_each_box(int expert, int tile, int chunk,
                                                      Visit visit) {
    if (!elect_one()) return;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
#pragma unroll
      for (int piece = 0; piece < C::kPieces; ++piece)
        visit(piece * kPieceBytes + box * kPieceBytes / 2, expert * C::kRows + first_row(tile, box),
              (chunk * C::kPieces + piece) * 128);
    }
  }

  // Pieces past the matrix's end are zeros, and borrow the last scale.
  __device__ __forceinline__ const float* scale_of(i64 expert, int row, int piece) const {
    return scales_ + expert * C::kExpertScales + row / C::kScaleRows * C::kScaleColumns +
           least(piece, C::kScaleColumns - 1);
  }

  __device__ __forceinline__ void request(const Unit& unit, int chunk) {
    const int expert = uniform(schedule_.expert_at(unit.start));
    Barrier& filled = memory_.filled[warp_];
    for_each_box(expert, unit.tile, chunk, [&](int offset, int row, int byte) {
      if (offset == 0) filled.arrive_expecting(C::kPieces * kPieceBytes);
      early_copy_box(memory_.chunks[warp_] + offset, map_, row, byte, filled, evict_first_policy());
    });
    if constexpr (C::kScaleRows > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunk_scales_[i] = early_load(scale_of(expert, first_row(unit.tile, i / 2) + Product::row(),
                                               chunk * C::kPieces + Product::piece(i % 2)));
    }
    __syncwarp();  // Or the compiler loads the scales only after the activations have come.
  }

  __device__ __forceinline__ void prefetch(const Unit& unit, int chunk) const {
    for_each_box(schedule_.expert_at(unit.start), unit.tile, chunk, [&](int, int row, int byte) {
      early_prefetch_box(map_, row, byte, evict_first_policy());
    });
    __syncwarp();
  }

  __device__ __forceinline__ void keep(float sum, int place, int end, int part, int step) {
    const int half = threadIdx.x / 2 % 2, side = threadIdx.x % 2;
    if (side >= Product::kSides || place + side >= end) return;
    float& kept = memory_.sums[schedule_.pair_at(place + side)][part][8 * half + Product::row()];
    kept = step ? kept + sum : sum;
  }

  ExpertMemory<C>& memory_;
  const Schedule<C>& schedule_;
  const TensorMap& map_;
  const float* scales_;
  const int warp_;
  int copies_ = 0;
  bool requested_ = false;
  float chunk_scales_[4] = {1, 1, 1, 1};
};

}  // namespace graphpdl
