// `TileScheduler`'s tiles and chains, in jobs that leave fewer of Hopper's SMs idle when a GEMM has few rows.
#pragma once

#include "gemm/schedulers/tile_scheduler.cuh"
#include "gemm/sm90/roles.cuh"

namespace arcweld::gemm::sm90 {

// A cluster's second block would idle in a last row of tiles that is half empty. So that row is folded: both blocks
// take its live half, in two neighbouring runs. A pair of runs then has one span for each half of a row, and those read
// its part of B together.
//
// A span is one job. But if the last wave would leave half of the workers idle, each of its spans' two chains is a job.
template <class Mainloop>
class FoldingScheduler : public TileScheduler<Mainloop> {
 public:
  static_assert(Mainloop::kTakesTurns && Mainloop::kInterleave == 2);
  using TileScheduler<Mainloop>::TileScheduler;

  [[nodiscard]] int64_t most_jobs() const {
    return count_spans<int64_t>(ceil_div(this->rows_.bound, kHalf)) * (has_two_chains() ? 2 : 1);
  }

  struct Jobs {
    const FoldingScheduler& plan;
    int rows;
    int k_size;
    int whole_spans;
    int parted_spans;

    [[nodiscard]] ARCWELD_DEVICE int count() const { return whole_spans + 2 * parted_spans; }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const int part = max(job - whole_spans, 0);
      const int stride = job < whole_spans ? 1 : 2;
      const int halves = ceil_div(rows, kHalf);
      const GridPlace place = plan.place(job - part + part / 2, halves);
      const int leading_run = 2 * place.col + place.row % 2;
      const bool is_folded = (place.row | 1) == halves;
      const int run = leading_run + (is_folded ? gpu::rank_in_cluster() : 0);
      // The blocks release each other's stages, so one whose run is shorter goes on past the last column and chain.
      const int length = plan.length(leading_run);
      for (int i = part % 2; i < length; i += stride) {
        Tile tile = plan.tile(place.row / 2, run, i, length, rows, k_size);
        tile.is_folded = is_folded;
        tile.keeps_turn = stride == 2 && !tile.closes_chain;
        visit(tile);
      }
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const {
    const int rows = this->rows_.get();
    const int spans = count_spans<int>(ceil_div(rows, kHalf));
    const int last_wave = spans % worker_count();
    const int parted = has_two_chains() && 2 * last_wave <= worker_count() ? last_wave : 0;
    return {*this, rows, this->k_size_.get(), spans - parted, parted};
  }

 private:
  static constexpr int kHalf = Mainloop::kTileM / 2;

  [[nodiscard]] ARCWELD_INLINE bool has_two_chains() const { return this->run_tiles_ > 1; }

  template <class Count>
  [[nodiscard]] ARCWELD_INLINE Count count_spans(Count halves) const {
    return halves / 2 * this->runs_ + halves % 2 * ceil_div(this->runs_, 2);
  }

  // A span's half of a row and its pair of runs, in bands. A last run with no neighbour has the even halves alone.
  [[nodiscard]] ARCWELD_DEVICE GridPlace place(int span, int halves) const {
    const int band_spans = this->band_ * this->runs_;
    const int band_start = span / band_spans * 2 * this->band_;
    const int band_height = min(2 * this->band_, halves - band_start);
    const int pair = span % band_spans / band_height;
    const int half = span % band_spans % band_height;
    return {band_start + (2 * pair + 1 == this->runs_ ? 2 * half : half), pair};
  }
};

}  // namespace arcweld::gemm::sm90
