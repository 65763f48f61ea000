// Cuts a GEMM into jobs along M and N.
#pragma once

#include <algorithm>

#include "gemm/schedulers/bands.cuh"
#include "gemm/schedulers/scheduler.cuh"

namespace arcweld::gemm {

// A job is a run of tiles along one row of tiles. Jobs are numbered in bands.
//
// A worker deals a run's tiles to its `Mainloop::kInterleave` consumers in turn, so a run holds that many chains.
template <class Mainloop>
class TileScheduler {
 public:
  using TiledFor = Mainloop;

  // Cuts each row into at most `most_chains` chains, a multiple of the interleave, in a way that depends on `cols`
  // alone. By default each tile is a job.
  TileScheduler(Extent rows, int cols, Extent k_size, int most_chains = 0)
      : rows_(rows),
        k_size_(k_size),
        cols_(cols),
        col_tiles_(ceil_div(cols, Mainloop::kTileN)),
        run_tiles_(most_chains == 0 ? 1 : kInterleave * std::max(1, ceil_div(col_tiles_, most_chains))),
        runs_(ceil_div(col_tiles_, run_tiles_)),
        band_(band_for(k_size.bound, Mainloop::kTileM)) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{ceil_div(rows_.bound, Mainloop::kTileM)} * runs_; }

  [[nodiscard]] int chains_per_row() const {
    return col_tiles_ / run_tiles_ * kInterleave + std::min(col_tiles_ % run_tiles_, int{kInterleave});
  }

  struct Jobs {
    const TileScheduler& plan;
    int rows;
    int k_size;

    [[nodiscard]] ARCWELD_DEVICE int count() const { return ceil_div(rows, Mainloop::kTileM) * plan.runs_; }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const GridPlace place = place_in_bands(job, ceil_div(rows, Mainloop::kTileM), plan.runs_, plan.band_);
      const int length = plan.length(place.col);
      for (int i = 0; i < length; ++i) visit(plan.tile(place.row, place.col, i, length, rows, k_size));
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, rows_.get(), k_size_.get()}; }

 protected:
  static constexpr int kInterleave = Mainloop::kInterleave;

  [[nodiscard]] ARCWELD_DEVICE int length(int run) const { return min(run_tiles_, col_tiles_ - run * run_tiles_); }

  [[nodiscard]] ARCWELD_DEVICE Tile tile(int row, int run, int index, int length, int row_end, int k_size) const {
    return {.row = row * Mainloop::kTileM,
            .col = (run * run_tiles_ + index) * Mainloop::kTileN,
            .row_end = row_end,
            .col_end = cols_,
            .k_size = k_size,
            .chain = run * kInterleave + index % kInterleave,
            .opens_chain = index < kInterleave,
            .closes_chain = index + kInterleave >= length};
  }

  Extent rows_;
  Extent k_size_;
  int cols_;
  int col_tiles_;
  int run_tiles_;
  int runs_;
  int band_;
};

}  // namespace arcweld::gemm
