// The dense GEMM's jobs. The host knows all its sizes, and it has neither chains nor groups, so a job is only a place.
#pragma once

#include <algorithm>

#include "gemm/dense_tiles.h"
#include "gemm/schedulers/bands.cuh"

namespace arcweld::gemm {

// A job is one tile for each block of a cluster. Jobs are numbered in bands.
template <TileShape kTile>
class TileOrder {
 public:
  TileOrder(int rows, int col_tiles, int k_size)
      : job_rows_(ceil_div(rows, int{kRowsPerJob})),
        col_tiles_(col_tiles),
        band_(std::min(band(col_tiles, k_size), job_rows_)) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{job_rows_} * col_tiles_; }

  [[nodiscard]] ARCWELD_DEVICE const TileOrder& resolve() const { return *this; }
  [[nodiscard]] ARCWELD_DEVICE int count() const { return job_rows_ * col_tiles_; }

  // Where the tile of the cluster's block `rank` starts in the result.
  [[nodiscard]] ARCWELD_DEVICE GridPlace corner(int job, int rank) const {
    const GridPlace place = place_in_bands(job, job_rows_, col_tiles_, band_);
    return {place.row * kRowsPerJob + rank * kTileM, place.col * kTileN};
  }

 private:
  static constexpr int kTileM = kTile.m;
  static constexpr int kTileN = kTile.n;
  static constexpr int kRowsPerJob = kTile.cluster * kTile.m;

  // The epilogues' traffic leaves little in L2 from one wave to the next, so what counts is how few operands a wave
  // has.
  static int band(int col_tiles, int k_size) {
    if (kTile != kLargeTile) return band_for(k_size, kRowsPerJob);
    // A wave of whole rows is then about square, and never straddles two bands.
    constexpr int kSquare = kLeastBandRows / kRowsPerJob;
    if (col_tiles <= kSquare) return 1;
    // Eleven rows divide an H100's wave of 66 jobs. With a deeper K, none of their A would be left for the next wave.
    constexpr int kWaveRows = 11;
    constexpr int kShallowK = 2048;
    return k_size <= kShallowK ? kWaveRows : kSquare;
  }

  int job_rows_;
  int col_tiles_;
  int band_;
};

}  // namespace arcweld::gemm
