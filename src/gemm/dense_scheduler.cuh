// The order in which workers visit the tiles of one dense product.
#pragma once

#include <algorithm>

#include "gemm/product.cuh"

namespace arcweld::gemm {

// A job is a run of tiles along one row of tiles, and jobs are dealt to the workers in turn. They are numbered down a
// band of rows first, so that the workers of one wave share a few tiles of B, and the band of A stays in L2.
//
// A worker deals a run's tiles to its `Loop::kInterleave` consumers in turn, so a run holds that many chains.
template <class Loop>
class DenseScheduler {
 public:
  // Cuts each row into about `most_chains` chains or fewer, in a way that depends on `cols` alone.
  // By default each tile is a job.
  DenseScheduler(Extent rows, int cols, Extent depth, int most_chains = 0)
      : rows_(rows),
        depth_(depth),
        col_tiles_(ceil_div(cols, Loop::kCols)),
        run_tiles_(most_chains == 0 ? 1 : kInterleave * std::max(1, ceil_div(col_tiles_, most_chains))),
        runs_(ceil_div(col_tiles_, run_tiles_)),
        band_(band_for(depth.bound)) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{ceil_div(rows_.bound, Loop::kRows)} * runs_; }

  [[nodiscard]] int chains_per_row() const {
    return col_tiles_ / run_tiles_ * kInterleave + std::min(col_tiles_ % run_tiles_, int{kInterleave});
  }

  template <class Visit>
  ARCWELD_DEVICE void for_each_tile(int worker, int workers, const Visit& visit) const {
    const int rows = rows_.get();
    const int depth = depth_.get();
    const int row_tiles = ceil_div(rows, Loop::kRows);
    for (int job = worker; job < row_tiles * runs_; job += workers) {
      const int band_start = job / (band_ * runs_) * band_;
      const int band_height = min(band_, row_tiles - band_start);
      const int job_in_band = job - band_start * runs_;
      const int run = job_in_band / band_height;
      const int row_tile = band_start + job_in_band % band_height;
      const int length = min(run_tiles_, col_tiles_ - run * run_tiles_);
      for (int i = 0; i < length; ++i) {
        visit(Tile{.row = row_tile * Loop::kRows,
                   .col = (run * run_tiles_ + i) * Loop::kCols,
                   .row_end = rows,
                   .depth = depth,
                   .chain = run * kInterleave + i % kInterleave,
                   .opens_chain = i < kInterleave,
                   .closes_chain = i + kInterleave >= length});
      }
    }
  }

 private:
  static constexpr int kInterleave = Loop::kInterleave;

  // As many rows of tiles as stay in L2. If A is too deep for that, enough to make a wave about square.
  static int band_for(int depth) {
    const int64_t kResidentBytes = tune("BAND_MIB", 16) * kMiB;
    const int kLeastRows = tune("BAND_ROWS", 2048);
    const int64_t rows = std::max<int64_t>(kLeastRows, kResidentBytes / (2 * int64_t{std::max(depth, 256)}));
    return static_cast<int>(rows / Loop::kRows);
  }

  Extent rows_;
  Extent depth_;
  int col_tiles_;
  int run_tiles_;
  int runs_;
  int band_;
};

}  // namespace arcweld::gemm
