// Reductions along a fragment's rows. The four lanes that share rows reduce each of them together, and then lane r of
// the four owns row r.
#pragma once

#include "cuda/reduce.cuh"
#include "softmax/math.h"

namespace arcweld::head {

inline constexpr int kLanesPerRow = 4;

ARCWELD_DEVICE int own_row() { return gpu::lane_index() % kLanesPerRow; }

// What a thread knows of the row that it owns in a tile.
struct OwnRow {
  int index;  // -1 if it owns no live row.
  float max;
  softmax::ScoreMap map;
};

template <class T>
ARCWELD_DEVICE T from_owner(T value, int r) {
  return __shfl_sync(gpu::kAllLanes, value, r, kLanesPerRow);
}

// Joins the lanes' parts of row r into its owner's `result`.
template <class T, class Join>
ARCWELD_DEVICE void deliver(T part, int r, const Join& join, T& result) {
  gpu::butterfly_outwards(kLanesPerRow, [&](gpu::Peer peer) { part = join(part, peer(part)); });
  result = own_row() == r ? part : result;
}

// Reduces the thread's own row: by `add` within a lane, and by `join` across lanes.
template <class Accumulator, class T, class Join, class Add>
ARCWELD_DEVICE T reduce_rows(Accumulator& scores, T start, const Join& join, const Add& add) {
  static_assert(Accumulator::kLanesPerRow == kLanesPerRow && Accumulator::kOwnRows <= kLanesPerRow);
  T result = start;
#pragma unroll
  for (int r = 0; r < Accumulator::kOwnRows; ++r) {
    T part = start;
#pragma unroll
    for (int c = 0; c < Accumulator::kOwnCols; ++c) part = add(part, scores.at(r, c), c);
    deliver(part, r, join, result);
  }
  return result;
}

}  // namespace arcweld::head
