// Cuts the last tiles of a dense product along their depth too, where they would leave workers idle.
#pragma once

#include <algorithm>

#include "gemm/bands.cuh"
#include "gemm/product.cuh"

namespace arcweld::gemm {

// The rows after `whole_rows` are summed in parts. Each part's sums follow those of the one before, in one matrix, for
// the caller to add in order.
struct DepthCut {
  int whole_rows;
  int parts;
};

// Chooses the cut for any number of rows up to a bound.
struct DepthSplit {
  static constexpr int kMostWaves = 8;  // Of parts.

  int workers = 1;
  int tile_rows = 1;
  int col_tiles = 1;
  int most_parts = 1;
  int stacked_rows = 0;  // That there is room for.

  // Has room for what `rows` rows would best take, and for one wave of parts of fewer, within `spare_rows` more.
  template <class Loop>
  static DepthSplit plan(Device device, int rows, int cols, int depth, int spare_rows) {
    constexpr int kLeastDepth = 512;
    DepthSplit split{Loop::workers(device), Loop::kRows, std::max(ceil_div(cols, Loop::kCols), 1),
                     std::max(depth / kLeastDepth, 1), rows + spare_rows};
    const DepthCut best = split.cut(rows);
    const int wave_rows =
        rows > Loop::kRows && split.most_parts > 1 ? split.workers / split.col_tiles * Loop::kRows : 0;
    split.stacked_rows = rows + std::max((rows - best.whole_rows) * (best.parts - 1), std::min(wave_rows, spare_rows));
    return split;
  }

  [[nodiscard]] ARCWELD_INLINE int tiles(int rows) const { return ceil_div(rows, tile_rows) * col_tiles; }

  // What doesn't fit in whole waves tries to fill each small number of them. More parts must pay for their sums.
  [[nodiscard]] ARCWELD_INLINE DepthCut cut(int rows) const {
    const int whole_rows = tiles(rows) / workers * workers / col_tiles * tile_rows;
    if (whole_rows >= rows) return {whole_rows, 1};
    const int rest = tiles(rows - whole_rows);
    const int room = 1 + (stacked_rows - rows) / (rows - whole_rows);
    const int most = most_parts < room ? most_parts : room;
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

// A job is a whole tile or, after those, one part of a tile. A part is a group, which begins as far down as its sums.
template <class Loop>
struct SplitScheduler {
  DepthSplit split;
  Extent rows;
  const DepthCut* cut;  // `split.cut` of the rows, on the device.
  int cols;
  int depth;

  [[nodiscard]] int64_t most_jobs() const {
    const int64_t tiles = split.tiles(rows.bound);
    return std::min(tiles + int64_t{DepthSplit::kMostWaves} * split.workers, tiles * split.most_parts);
  }

  struct Jobs {
    const SplitScheduler& plan;
    int rows;
    DepthCut cut;

    [[nodiscard]] ARCWELD_DEVICE int count() const {
      const int whole = plan.split.tiles(cut.whole_rows);
      return whole + (plan.split.tiles(rows) - whole) * cut.parts;
    }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const int whole = plan.split.tiles(cut.whole_rows);
      const bool is_cut = job >= whole;
      const int span = is_cut ? rows - cut.whole_rows : cut.whole_rows;
      const int index = is_cut ? job - whole : job;
      const int part = index / plan.split.tiles(span);
      const GridPlace place = place_in_bands(index % plan.split.tiles(span), ceil_div(span, Loop::kRows),
                                             plan.split.col_tiles, kLeastBandRows / Loop::kRows);
      const int part_depth = round_up(ceil_div(plan.depth, is_cut ? cut.parts : 1), kDepthGranule);
      const int start = part * part_depth;
      visit(Tile{.row = (is_cut ? cut.whole_rows : 0) + place.row * Loop::kRows,
                 .col = place.col * Loop::kCols,
                 .row_end = rows,
                 .col_end = plan.cols,
                 .depth = max(0, min(part_depth, plan.depth - start)),
                 .depth_start = start < plan.depth ? start : 0,
                 .group = {part, part * span, part * span + rows}});
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, rows.get(), *cut}; }
};

}  // namespace arcweld::gemm
