// `DenseScheduler`'s tiles and chains, for a Hopper loop whose last row of tiles may be half empty.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "gemm/dense_scheduler.cuh"

namespace arcweld::gemm::sm90 {

// A cluster's second block would idle in such a row. So the row is folded: both blocks take its live half, in two
// neighbouring runs. A pair of runs then has one job for each half of a row, and those read its part of B together.
template <class Loop>
class FoldingScheduler : public DenseScheduler<Loop> {
 public:
  using DenseScheduler<Loop>::DenseScheduler;

  [[nodiscard]] int64_t most_jobs() const { return int64_t{ceil_div(this->rows_.bound, kHalf)} * pairs(); }

  struct Jobs {
    const FoldingScheduler& plan;
    int rows;
    int depth;

    [[nodiscard]] ARCWELD_DEVICE int count() const { return ceil_div(rows, kHalf) * plan.pairs(); }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const int halves = ceil_div(rows, kHalf);
      const GridPlace place = place_in_bands(job, halves, plan.pairs(), 2 * plan.band_);
      const int leading_run = 2 * place.col + place.row % 2;
      const bool is_folded = (place.row | 1) == halves;
      const int run = leading_run + (is_folded ? gpu::rank_in_cluster() : 0);
      // The blocks release each other's stages, so one whose run is shorter goes on past the last column and chain.
      const int length = plan.length(leading_run);
      for (int i = 0; i < length; ++i) {
        Tile tile = plan.tile(place.row / 2, run, i, length, rows, depth);
        tile.is_folded = is_folded;
        visit(tile);
      }
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, this->rows_.get(), this->depth_.get()}; }

 private:
  static constexpr int kHalf = Loop::kRows / 2;

  [[nodiscard]] ARCWELD_INLINE int pairs() const { return ceil_div(this->runs_, 2); }
};

}  // namespace arcweld::gemm::sm90
