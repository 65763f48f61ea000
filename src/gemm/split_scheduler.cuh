// Cuts a dense product along its depth too, where its tiles alone would leave workers idle.
#pragma once

#include <algorithm>

#include "gemm/bands.cuh"
#include "gemm/product.cuh"

namespace arcweld::gemm {

// Chooses the number of parts. Each has sums of its own, stacked in one matrix, for the caller to add in order.
struct DepthSplit {
  static constexpr int kMostWaves = 8;

  int workers;
  int tile_rows;
  int col_tiles;
  int most_parts;
  int stacked_rows;  // That there is room for.

  // Has room for what `rows` rows would best take, within `spare_rows` more.
  template <class Loop>
  static DepthSplit plan(Device device, int rows, int cols, int depth, int spare_rows) {
    constexpr int kLeastDepth = 512;
    DepthSplit split{Loop::workers(device), Loop::kRows, ceil_div(cols, Loop::kCols), depth / kLeastDepth,
                     rows + spare_rows};
    split.stacked_rows = rows * split.parts(rows);
    return split;
  }

  [[nodiscard]] ARCWELD_INLINE int tiles(int rows) const { return ceil_div(rows, tile_rows) * col_tiles; }

  // Tries to fill each small number of waves. More parts must save enough to pay for their sums.
  [[nodiscard]] ARCWELD_INLINE int parts(int rows) const {
    if (tiles(rows) == 0) return 1;
    int best = 1;
    int best_waves = ceil_div(tiles(rows), workers);
    const int most = most_parts < stacked_rows / rows ? most_parts : stacked_rows / rows;
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int fitting = waves * workers / tiles(rows);
      const int candidate = fitting < most ? fitting : most;
      if (int64_t{20} * waves * best < int64_t{19} * best_waves * candidate) {
        best = candidate;
        best_waves = waves;
      }
    }
    return best;
  }
};

// A job is one part of one tile. Part p is the group that has the p-th stretch of the stacked rows.
template <class Loop>
struct SplitScheduler {
  DepthSplit split;
  Extent rows;
  Extent parts;  // `split.parts` of the rows.
  int depth;

  [[nodiscard]] int64_t most_jobs() const {
    const int64_t tiles = split.tiles(rows.bound);
    return std::clamp<int64_t>(int64_t{DepthSplit::kMostWaves} * split.workers, tiles,
                               tiles * std::max(parts.bound, 1));
  }

  struct Jobs {
    const SplitScheduler& plan;
    int rows;
    int parts;

    [[nodiscard]] ARCWELD_DEVICE int count() const { return plan.split.tiles(rows) * parts; }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const int part = job / plan.split.tiles(rows);
      const GridPlace place = place_in_bands(job % plan.split.tiles(rows), ceil_div(rows, Loop::kRows),
                                             plan.split.col_tiles, kLeastBandRows / Loop::kRows);
      const int part_depth = round_up(ceil_div(plan.depth, parts), kDepthGranule);
      const int start = part * part_depth;
      visit(Tile{.row = place.row * Loop::kRows,
                 .col = place.col * Loop::kCols,
                 .row_end = rows,
                 .depth = max(0, min(part_depth, plan.depth - start)),
                 .depth_start = start < plan.depth ? start : 0,
                 .group = {part, part * rows, (part + 1) * rows}});
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, rows.get(), parts.get()}; }
};

}  // namespace arcweld::gemm
