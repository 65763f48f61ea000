// How a GPU cuts rows into slices, one for each block.
#pragma once

#include <algorithm>

#include "loss/passes.h"

namespace arcweld::loss {

inline constexpr int kMaxThreads = 256;
inline constexpr int kMinBlocks = 3;
inline constexpr int kMaxCluster = 16;
inline constexpr int kMaxRounds = 16;  // In which a block of a cluster sums its slice.
inline constexpr int kLineBytes = 128;

// The columns that each lane of a warp holds at one time, to sum them and to write their gradient.
ARCWELD_INLINE constexpr int summed_columns(bool has_teacher) { return has_teacher ? 16 : 32; }
inline constexpr int kWrittenColumns = 16;

// It depends on the rows' width and types alone, which is what makes results batch-invariant.
struct Slicing {
  int count;    // Slices in a row.
  int columns;  // In each but the last: whole tiles.
  int threads;

  // The gradient's tiles may start 64 columns before a slice, and end a tile after it. They discard what is there.
  static constexpr int kMarginBytes = 64 * sizeof(float);
  [[nodiscard]] ARCWELD_INLINE int buffer_bytes(DType dtype) const {
    return kMarginBytes + kLineBytes + (columns + 32 * kWrittenColumns) * (dtype == DType::kFloat32 ? 4 : 2);
  }
  [[nodiscard]] int shared_bytes(const Inputs& inputs, bool has_teacher) const {
    return buffer_bytes(inputs.logits.dtype) + (has_teacher ? buffer_bytes(inputs.teacher.dtype) : 0);
  }
};

// Rows that a cluster can hold have at most kMaxCluster slices with `for_clusters`.
inline Slicing cut_rows(const Inputs& inputs, bool has_teacher, bool for_clusters) {
  constexpr int64_t kSmallSlice = 32 << 10;
  constexpr int64_t kLargeSlice = 64 << 10;
  constexpr int64_t kLargestSlice = 128 << 10;
  const int width = std::max(inputs.width(), 1);
  const int64_t bytes = width * (size_of(inputs.logits.dtype) + (has_teacher ? size_of(inputs.teacher.dtype) : 0));
  const bool is_large = for_clusters && bytes > 8 * kSmallSlice && bytes <= kMaxCluster * kLargestSlice;
  const int64_t count =
      is_large ? std::min<int64_t>(ceil_div(bytes, kLargeSlice), kMaxCluster) : ceil_div(bytes, kSmallSlice);
  const int lane_columns = summed_columns(has_teacher);
  const int columns = round_up(static_cast<int>(ceil_div(width, count)), 32 * lane_columns);
  return {ceil_div(width, columns), columns, std::min(is_large ? 256 : 128, columns / lane_columns)};
}

}  // namespace arcweld::loss
