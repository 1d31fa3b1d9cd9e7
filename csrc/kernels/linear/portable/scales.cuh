// A weight's scales or zero points, from memory into a ScaleTable and from there to a lane.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/linear/portable/shape.cuh>

namespace graphpdl {

template <class S, class Table>
class Scales {
  static constexpr int kSize = Table::kSize, kRowBytes = Table::kRowBytes;
  static constexpr int kLanes = least(32, 1 << log2(2 * Table::kWords - 1));  // For a row.

 public:
  __device__ __forceinline__ Scales(Table& table, const PortableWork<S>& work, const void* source,
                                    int expert)
      : table_(table),
        work_(work),
        first_byte_(S::kScaleColumns > 1 ? work.first_column / S::kGroup * kSize : 0),
        first_(static_cast<const u8*>(source) + i64{expert} * S::kExpertScales * kSize +
               first_byte_) {
    // Only scales for single rows are narrower than a word, and tiles are whole words apart.
    const u32 pair = work.first_pair() + work.lane / 4;
    const u32 origin = pair / S::kTableStep * 4 * Table::kPitch;
    for (int half = 0; half < 2; ++half)
      origins_[half] =
          half && (!Table::kSkews || S::kHalfRows % 4 * kRowBytes % 4 == 0)
              ? origins_[0]
              : settled(origin + skew(first_ + u64(work.row_of(half, pair)) * kRowBytes));
  }

  // By the whole CTA. What lies past a row's end becomes zero.
  __device__ __forceinline__ void early_copy() const {
#pragma unroll 1
    for (u32 row = threadIdx.x / kLanes; row < Table::kHalfRows; row += S::kThreads / kLanes)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = row * S::kTableStep;
        const u8* start = first_ + u64{u32(work_.row_of(half, pair)) / S::kScaleRows} * kRowBytes;
        const int end = pair < work_.pairs(half) ? kRowBytes - first_byte_ + skew(start) : 0;
#pragma unroll 2
        for (int word = threadIdx.x % kLanes; word < Table::kWords; word += kLanes) {
          const int bytes = Table::kSkews    ? most(0, least(end - 4 * word, 4))
                            : 4 * word < end ? 4
                                             : 0;
          copy_word(&table_.words[(half * Table::kHalfRows + row) * Table::kPitch + word],
                    start - skew(start) + 4 * word, bytes);
        }
      }
  }

  // For the lane's row in one of the warp's tiles, and so many columns into the warp's step.
  __device__ __forceinline__ typename Table::Value at(const Stage<S>& stage, int tile, int half,
                                                      int column) const {
    u32 byte = origins_[half] + stage.pair / 8 * (8 / S::kTableStep * 4 * Table::kPitch);
    if (Table::kGroups > 1) byte += (stage.column + work_.depth() * S::kStep) / S::kGroup * kSize;
    const int row = half * Table::kHalfRows + 8 * tile / S::kTableStep;
    const u8* own = reinterpret_cast<const u8*>(table_.words + row * Table::kPitch) + byte;
    return reinterpret_cast<const typename Table::Value*>(
        own)[Table::kGroups > 1 ? column / S::kGroup : 0];
  }

 private:
  // memcheck counts more than the bytes of a partial cp.async, so a matrix's last come singly.
  __device__ __forceinline__ void copy_word(u32* target, const u8* source, int bytes) const {
    const u8* end = first_ - first_byte_ + i64{S::kRows} * kRowBytes;
    if (!Table::kSkews || bytes % 4 == 0 || source + 8 <= end)
      return early_copy_up_to_word(target, source, bytes);
    u32 word = 0;
#pragma unroll 1
    for (int i = 0; i < bytes; ++i) word |= u32{early_load(source + i)} << 8 * i;
    *target = word;
  }

  static __device__ __forceinline__ int skew(const u8* start) {
    return Table::kSkews ? u64(start) % 4 : 0;
  }

  Table& table_;
  const PortableWork<S>& work_;
  const int first_byte_;
  const u8* first_;
  u32 origins_[2];
};

}  // namespace graphpdl
