// Rounds an accumulator, and stores it straight from registers.
#pragma once

#include "gemm/portable/shared_tile.cuh"

namespace arcweld::gemm::portable {

// `out` has contiguous rows.
template <class T>
ARCWELD_DEVICE void store(const Matrix<T>& out, const Tile& tile, Acc& acc) {
  const bool in_pairs = has_aligned_rows(out, 2) && tile.col + kTileSize <= out.cols;
#pragma unroll
  for (int r = 0; r < Acc::kOwnRows; ++r) {
    if (tile.row + Acc::row(r) >= out.rows) continue;
    T* row = out.at(tile.row + Acc::row(r), tile.col);
    if (in_pairs) {
#pragma unroll
      for (int c = 0; c < Acc::kOwnCols; c += 2) {
        *reinterpret_cast<gpu::Vector<T, 2>*>(row + Acc::col(c)) = {T{acc.at(r, c)}, T{acc.at(r, c + 1)}};
      }
    } else {
#pragma unroll
      for (int c = 0; c < Acc::kOwnCols; ++c) {
        if (tile.col + Acc::col(c) < out.cols) row[Acc::col(c)] = T{acc.at(r, c)};
      }
    }
  }
}

template <class T>
ARCWELD_DEVICE void store_transposed(const Matrix<T>& out, const Tile& tile, Acc& acc) {
#pragma unroll
  for (int c = 0; c < Acc::kOwnCols; ++c) {
    if (tile.col + Acc::col(c) >= out.rows) continue;
    T* row = out.at(tile.col + Acc::col(c)) + tile.row;
#pragma unroll
    for (int r = 0; r < Acc::kOwnRows; ++r) {
      if (tile.row + Acc::row(r) < out.cols) row[Acc::row(r)] = T{acc.at(r, c)};
    }
  }
}

}  // namespace arcweld::gemm::portable
