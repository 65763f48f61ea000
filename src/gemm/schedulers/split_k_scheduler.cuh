// Split-K for the last tiles of a GEMM, where they would leave workers idle.
#pragma once

#include <algorithm>

#include "gemm/schedulers/bands.cuh"
#include "gemm/schedulers/scheduler.cuh"

namespace arcweld::gemm {

// The rows after `whole_rows` are summed in splits of K. Each split's sums follow those of the one before, in one
// matrix, for the caller to add in order.
struct SplitKCut {
  int whole_rows;
  int splits;
};

// Chooses the cut for any number of rows up to a bound.
struct SplitK {
  static constexpr int kMostWaves = 8;  // Of splits.

  int workers = 1;
  int tile_rows = 1;
  int col_tiles = 1;
  int most_splits = 1;
  int stacked_rows = 0;  // That there is room for.

  // Has room for what `rows` rows would best take, and for one wave of splits of fewer, within `spare_rows` more.
  template <class Mainloop>
  static SplitK plan(Device device, int rows, int cols, int k_size, int spare_rows) {
    constexpr int kLeastK = 512;
    SplitK split{Mainloop::workers(device), Mainloop::kTileM, std::max(ceil_div(cols, Mainloop::kTileN), 1),
                 std::max(k_size / kLeastK, 1), rows + spare_rows};
    const SplitKCut best = split.cut(rows);
    const int wave_rows =
        rows > Mainloop::kTileM && split.most_splits > 1 ? split.workers / split.col_tiles * Mainloop::kTileM : 0;
    split.stacked_rows = rows + std::max((rows - best.whole_rows) * (best.splits - 1), std::min(wave_rows, spare_rows));
    return split;
  }

  [[nodiscard]] ARCWELD_INLINE int tiles(int rows) const { return ceil_div(rows, tile_rows) * col_tiles; }

  // What doesn't fit in whole waves tries to fill each small number of them. More splits must pay for their sums.
  [[nodiscard]] ARCWELD_INLINE SplitKCut cut(int rows) const {
    const int whole_rows = tiles(rows) / workers * workers / col_tiles * tile_rows;
    if (whole_rows >= rows) return {whole_rows, 1};
    const int rest = tiles(rows - whole_rows);
    const int room = 1 + (stacked_rows - rows) / (rows - whole_rows);
    const int most = most_splits < room ? most_splits : room;
    int best = 1;
    int best_waves = ceil_div(rest, workers);
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int candidate = waves * workers / rest < most ? waves * workers / rest : most;
      if (int64_t{20} * waves * best < int64_t{19} * best_waves * candidate) {
        best = candidate;
        best_waves = waves;
      }
    }
    return {whole_rows, best};
  }
};

// A job is a whole tile or, after those, one split of a tile. A split is a group, which begins at its sums.
template <class Mainloop>
struct SplitKScheduler {
  using TiledFor = Mainloop;

  SplitK split;
  Extent rows;
  const SplitKCut* cut;  // `split.cut` of the rows, on the device.
  int cols;
  int k_size;

  [[nodiscard]] int64_t most_jobs() const {
    const int64_t tiles = split.tiles(rows.bound);
    return std::min(tiles + int64_t{SplitK::kMostWaves} * split.workers, tiles * split.most_splits);
  }

  struct Jobs {
    const SplitKScheduler& plan;
    int rows;
    SplitKCut cut;

    [[nodiscard]] ARCWELD_DEVICE int count() const {
      const int whole = plan.split.tiles(cut.whole_rows);
      return whole + (plan.split.tiles(rows) - whole) * cut.splits;
    }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const int whole = plan.split.tiles(cut.whole_rows);
      const bool is_cut = job >= whole;
      const int span = is_cut ? rows - cut.whole_rows : cut.whole_rows;
      const int index = is_cut ? job - whole : job;
      const int which = index / plan.split.tiles(span);
      const GridPlace place = place_in_bands(index % plan.split.tiles(span), ceil_div(span, Mainloop::kTileM),
                                             plan.split.col_tiles, kLeastBandRows / Mainloop::kTileM);
      const int split_k_size = round_up(ceil_div(plan.k_size, is_cut ? cut.splits : 1), kGranuleK);
      const int start = which * split_k_size;
      visit(Tile{.row = (is_cut ? cut.whole_rows : 0) + place.row * Mainloop::kTileM,
                 .col = place.col * Mainloop::kTileN,
                 .row_end = rows,
                 .col_end = plan.cols,
                 .k_size = max(0, min(split_k_size, plan.k_size - start)),
                 .k_start = start < plan.k_size ? start : 0,
                 .group = {which, which * span, which * span + rows}});
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, rows.get(), *cut}; }
};

}  // namespace arcweld::gemm
