// The order of a GEMM's tiles.
#pragma once

#include <algorithm>

#include "cuda/thread.cuh"

namespace arcweld::gemm {

struct GridPlace {
  int row;
  int col;
};

// Numbers a grid down a band of rows first, so that the places which run together share a few columns' operands, and
// the band's own stay in L2.
ARCWELD_DEVICE GridPlace place_in_bands(int index, int rows, int cols, int band) {
  const int band_start = index / (band * cols) * band;
  const int band_height = min(band, rows - band_start);
  const int index_in_band = index - band_start * cols;
  return {band_start + index_in_band % band_height, index_in_band / band_height};
}

// What a band spans at the least: enough to make a wave about square.
inline constexpr int kLeastBandRows = 2048;

// As many rows of tiles as have their 16-bit A stay in L2.
inline int band_for(int k_size, int tile_m) {
  constexpr int64_t kResidentBytes = 16 * kMiB;
  const int64_t rows = std::max<int64_t>(kLeastBandRows, kResidentBytes / (2 * int64_t{std::max(k_size, 256)}));
  return static_cast<int>(rows / tile_m);
}

}  // namespace arcweld::gemm
