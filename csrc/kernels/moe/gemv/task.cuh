// How a warp copies one task into a slot of its ring, and multiplies it by a token.
//
// A *step* is 128 bytes of eight rows, and a lane takes 16 from each half of them, or *side*. The
// sides are the upper and lower rows of mma.sync. Each of its eight columns meets just one of those
// eight pieces of a row, and zeros for the others. So a lane gets the sums of its own two pieces,
// which have one scale each whatever the format.
#pragma once

#include <graphpdl/moe/gemv/operand.cuh>

namespace graphpdl {

template <class M>
class GemvTask {
  using Format = typename M::Format;
  using Operand = typename M::Operand;
  static constexpr int kPieces = kTaskRowBytes / 64, kPieceColumns = 128 / Format::kBits;
  static constexpr int kWords = kPieceColumns / 8;  // Of eight values, in a piece.
  static constexpr int kStepOperandBytes = 8 * kWords * sizeof(typename Operand::Vector);

 public:
  // Its number among one expert's tasks.
  __device__ __forceinline__ GemvTask(u32 number, u32 lane)
      : unit(number / M::kUnitTasks), part(number % M::kUnitTasks), lane_(lane) {}

  const u32 unit, part;

  // What lies past a row's end becomes zero.
  __device__ __forceinline__ void early_copy(u8* slot, const GemvTensors& tensors,
                                             u32 expert) const {
    const u32 first_row = M::first_row(unit), odd = lane_ / 16;
    const u32 byte = part * kTaskRowBytes + lane_ % 16 * 16;
    const u8* source = tensors.values + (u64{expert} * M::kRows + first_row + odd) * M::kRowBytes;
    const bool is_inside = M::kRowBytes % kTaskRowBytes == 0 || byte < M::kRowBytes;
    const u32 target = (shared_address(slot) + 16 * lane_) ^ odd * 64;
#pragma unroll
    for (int row = 0; row < kUnitRows; row += 2)
      early_copy_vector(target + row * kTaskRowBytes,
                        source + byte + M::row_offset(row) * M::kRowBytes, is_inside,
                        evict_first_policy());
    if constexpr (M::kScaleRows > 0)
      early_copy_table<typename M::Scales>(slot + M::kScalesAt, tensors.scales, expert, first_row);
    if constexpr (M::kZeros)
      early_copy_table<typename M::Zeros>(slot + M::kZerosAt, tensors.zeros, expert, first_row);
  }

  // Takes the lane's share into registers, which frees the slot.
  __device__ __forceinline__ void read(const u8* slot) {
    const u32 origin = row() * kTaskRowBytes + lane_ % 8 * 16;  // Odd rows swap their sides.
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces_[i] = reinterpret_cast<const uint4*>(slot + (origin ^ i % 2 * 64))[i / 2 * 8];
      if constexpr (M::kScaleRows > 0)
        scales_[i] = entry<typename M::Scales>(slot + M::kScalesAt, i);
      if constexpr (M::kZeros) zeros_[i] = entry<typename M::Zeros>(slot + M::kZerosAt, i);
    }
  }

  // The sum for row(), over Format::kFactor. `blank` has a task's worth of zeros.
  template <class Rows>
  __device__ __forceinline__ float multiply(const Rows& operand, u32 run, const u8* blank) const {
    const u32 task = run * M::kUnitTasks + part, quarter = lane_ / 8;
    const u8* own = reinterpret_cast<const u8*>(operand.vectors) + task * 2 * kStepOperandBytes;
    // Two lanes of each eight supply x, and the others read zeros from a third group of banks.
    const u8* x =
        lane_ % 4 == quarter ? own + (row() % 2 * 4 + quarter) * 16 : blank + (quarter ^ 1) * 16;
    float sum = 0;
#pragma unroll
    for (int step = 0; step < kPieces / 2; ++step) {
      float products[4] = {};
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const uint4 top = weights(2 * step, w), bottom = weights(2 * step + 1, w);
        const uint4 b = activations(x + step * kStepOperandBytes, w);
        Operand::multiply(products, {{top.x, bottom.x, top.y, bottom.y}}, {b.x, b.y});
        Operand::multiply(products, {{top.z, bottom.z, top.w, bottom.w}}, {b.z, b.w});
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int i = 2 * step + side;
        float scale = 1;
        if constexpr (M::kScaleRows > 0) scale = widen(scales_[i]);
        if constexpr (Operand::kScaled) scale *= operand.scales[2 * task + step];
        if (M::kRowBytes % kTaskRowBytes == 0 || part * M::kTaskColumns + column(i) < M::kColumns)
          sum = fmaf(products[3 * side], scale, sum);
      }
    }
    return sum_over_lanes<4>(sum);
  }

  __device__ __forceinline__ u32 row() const { return lane_ / 4; }

 private:
  // Where the lane's piece `i` starts in the task.
  __device__ __forceinline__ u32 column(int i) const { return (4 * i + lane_ % 4) * kPieceColumns; }

  // Every fourth row starts on a word.
  template <class Table>
  __device__ __forceinline__ u32 skew() const {
    return row() * Table::kRowBytes % 4;
  }

  // Only words that hold some of the row are read, so none lies past the tensor's end.
  template <class Table>
  __device__ __forceinline__ void early_copy_table(u8* target, const void* table, u32 expert,
                                                   u32 first_row) const {
    const u32 first = Table::kGroups > 1 ? part * Table::kGroups * Table::kSize : 0;
    const u32 within =
        (first_row + M::row_offset(row())) / M::kScaleRows * Table::kRowBytes + first;
    const u8* source = static_cast<const u8*>(table) +
                       u64{expert} * (M::kExpertScales * Table::kSize) + (within - skew<Table>());
#pragma unroll
    for (int round = 0; round < Table::kWords; round += 4) {
      const u32 byte = 4 * (round + lane_ % 4);
      if (byte < 4 * Table::kWords && first + byte < Table::kRowBytes + skew<Table>())
        early_copy_word(reinterpret_cast<float*>(target + row() * Table::kPitch + byte),
                        reinterpret_cast<const float*>(source + byte));
    }
  }

  template <class Table>
  __device__ __forceinline__ typename Table::Value entry(const u8* table, int i) const {
    const u8* first = table + row() * Table::kPitch + skew<Table>();
    const u32 group = Table::kGroups > 1 ? column(i) / M::kGroup : 0;
    return reinterpret_cast<const typename Table::Value*>(first)[group];
  }

  __device__ __forceinline__ uint4 weights(int i, int w) const {
    const uint4& piece = pieces_[i];
    if constexpr (Format::kBits == 4) {
      u32 key = Format::kUsualKey;
      if constexpr (M::kZeros) key = Format::key(zeros_[i]);
      return Format::unpack(w == 0 ? piece.x : w == 1 ? piece.y : w == 2 ? piece.z : piece.w, key);
    } else {
      return word_of<Format>(piece, w);
    }
  }

  static __device__ __forceinline__ uint4 activations(const u8* x, int w) {
    return word_of<Operand>(reinterpret_cast<const uint4*>(x)[Format::kBits == 4 ? 8 * w : 0], w);
  }

  template <class Of>
  static __device__ __forceinline__ uint4 word_of(const uint4& bytes, int w) {
    if constexpr (Of::kBits == 8)
      return Of::unpack(w ? uint2{bytes.z, bytes.w} : uint2{bytes.x, bytes.y});
    else
      return bytes;
  }

  const u32 lane_;
  uint4 pieces_[kPieces];
  typename M::Scales::Value scales_[kPieces];
  u8 zeros_[kPieces];
};

}  // namespace graphpdl
