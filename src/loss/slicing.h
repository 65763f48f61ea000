// How a GPU cuts rows into slices, one for each block.
#pragma once

#include <algorithm>

#include "loss/passes.h"

namespace arcweld::loss {

inline constexpr int kMaxThreads = 512;
inline constexpr int kMinBlocks = 2;
inline constexpr int kMaxCluster = 16;
inline constexpr int kMaxRounds = 16;  // In which a block of a cluster sums its slice.
inline constexpr int kLineBytes = 128;

// In bytes. Two fit on a multiprocessor. With one on each, the largest cluster would need a GPC to itself, and so wait
// for any other stream's kernel to end.
inline constexpr int kLargestSlice = 96 << 10;
inline constexpr int kMostSharedBytes = kLargestSlice + (16 << 10);  // With its margins.

// The columns that each lane of a warp holds at one time, to sum them and to write their gradient.
ARCWELD_INLINE constexpr int summed_columns(bool has_teacher) { return has_teacher ? 16 : 32; }
inline constexpr int kWrittenColumns = 16;

// It depends on the rows' width, types and cap alone, which is what makes results batch-invariant.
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

// With `for_clusters`, a row that a cluster can hold gets at most kMaxCluster slices, and a longer one more than that.
inline Slicing cut_rows(const Inputs& inputs, bool has_teacher, bool for_clusters = false, bool is_capped = false) {
  const int64_t column_bytes = size_of(inputs.logits.dtype) + (has_teacher ? size_of(inputs.teacher.dtype) : 0);
  const int width = std::max(inputs.width(), 1);
  const int64_t bytes = width * column_bytes;
  int64_t count = ceil_div(bytes, 32 << 10);
  if (for_clusters && bytes <= int64_t{kMaxCluster} * kLargestSlice) {
    // Three to six blocks share a multiprocessor. Clusters of 1, 2 or a multiple of 4 leave the fewest idle.
    // A cap's arithmetic gains more from fewer blocks, whose warps fetch the same instructions at the same time.
    const int64_t fewest = ceil_div(bytes, has_teacher || is_capped ? 64 << 10 : 52 << 10);
    count = fewest <= 2 ? fewest : std::min<int64_t>(round_up(fewest, int64_t{is_capped ? 2 : 4}), kMaxCluster);
  }
  const int lane_columns = summed_columns(has_teacher);
  const int columns = round_up(static_cast<int>(ceil_div(width, count)), 32 * lane_columns);
  // At least 24 warps on a multiprocessor, however many slices fit there.
  const int64_t slice_bytes = columns * column_bytes;
  int threads = 128;
  if (slice_bytes > (32 << 10)) threads = 160;
  if (slice_bytes > (40 << 10)) threads = 224;
  if (slice_bytes > (52 << 10)) threads = 256;
  if (slice_bytes > (70 << 10)) threads = 480;
  return {ceil_div(width, columns), columns, std::min(threads, columns / lane_columns)};
}

// Hopper's launch, for rows of at most kMaxCluster slices. False as for `gpu::Stream::try_launch`. It is defined for
// every objective.
template <class Objective>
[[nodiscard]] bool try_run_in_clusters(const gpu::Stream& stream, const Forward<Objective>& pass,
                                       const Slicing& slicing);

}  // namespace arcweld::loss
