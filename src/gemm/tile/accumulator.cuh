// A tile in registers.
#pragma once

#include "cuda/thread.cuh"

namespace arcweld::gemm {

// One thread's share of the 64 * kStrips by kCols fp32 sums of a warpgroup. wgmma and mma.sync agree on it: four
// neighbouring lanes share a row, and each has two of every eight columns.
template <int kStripCount, int kColCount>
struct Accumulator {
  static constexpr int kStrips = kStripCount;
  static constexpr int kCols = kColCount;
  static constexpr int kStripRows = 64;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kOwnRows = 2 * kStrips;
  static constexpr int kOwnCols = kCols / kLanesPerRow;

  float strips[kStrips][2 * kOwnCols];

  // The thread's r-th row and c-th column.
  ARCWELD_DEVICE float& at(int r, int c) { return strips[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }

  // Where those lie in the tile.
  ARCWELD_DEVICE static int row(int r) {
    return gpu::warp_index_in_group() * 16 + gpu::lane_index() / kLanesPerRow + r / 2 * kStripRows + r % 2 * 8;
  }
  ARCWELD_DEVICE static int col(int c) { return first_col() + col_step(c); }
  ARCWELD_DEVICE static int first_col() { return gpu::lane_index() % kLanesPerRow * 2; }
  ARCWELD_DEVICE static constexpr int col_step(int c) { return c / 2 * 8 + c % 2; }

  // For a column that is known only at run time, by its distance from `first_col()`. Registers have no index, so `pick`
  // and `put` go through the whole row.
  ARCWELD_DEVICE static bool has_step(int step) { return step >= 0 && step < kCols && step % 8 < 2; }
  ARCWELD_DEVICE float pick(int r, int step) {
    float value = 0;
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) value = step == col_step(c) ? at(r, c) : value;
    return value;
  }
  ARCWELD_DEVICE void put(int r, int step, float value) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) at(r, c) = step == col_step(c) ? value : at(r, c);
  }

  // Replaces each sum by `update(sum, r, c)`.
  template <class Update>
  ARCWELD_DEVICE void transform(const Update& update) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) at(r, c) = update(at(r, c), r, c);
    }
  }

  ARCWELD_DEVICE void clear() {
    transform([](float /*sum*/, int /*r*/, int /*c*/) { return 0.0F; });
  }
};

}  // namespace arcweld::gemm
