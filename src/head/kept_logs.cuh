// Logits that are kept for any gradient, which an elementwise pass turns into dz.
//
// Each is stored as log2 of its exponential below its tile's maximum, which is in the notes. In fp16 the error of that
// shrinks with the distance from the maximum, so the likely tokens are nearly exact, and so is the entropy's gradient
// on flat rows. Rounded logits lose the first, and rounded exponentials the second. The target's score is kept in fp32.
#pragma once

#include "head/columns.cuh"
#include "head/gradient_products.cuh"
#include "head/head.h"
#include "head/own_row.cuh"

namespace arcweld::head {

// For inputs of type T.
template <class T>
struct KeepLogs {
  static constexpr auto kOutput = gemm::Output::kTile;
  using Stored = std::conditional_t<sizeof(T) == 2, gpu::Float16, float>;

  Matrix<float> maxima;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& /*logs*/, const OwnRow& own) const {
#pragma unroll
    for (int i = 0; i < Accumulator::kCols / Kept::kGroup; ++i) {
      const int group = tile.col / Kept::kGroup + i;
      if (own.index >= 0 && group < maxima.cols) maxima.at(own.index)[group] = own.max;
    }
  }
};

// Writes what the product with `MakeDz` would.
void restore_dz(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const TokenSlopes* rows,
                const Slab& slab);

}  // namespace arcweld::head
