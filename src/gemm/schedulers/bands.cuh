// The order of a product's tiles.
#pragma once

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

}  // namespace arcweld::gemm
