// Cuts grouped products into jobs of one tile. Only the device knows the groups' sizes.
#pragma once

#include "gemm/bands.cuh"
#include "gemm/product.cuh"

namespace arcweld::gemm {

// A group's rows are cut into the fewest slices that fit a tile, about equal, in multiples of `kWidthGranule`. Slices
// are listed in the groups' order, and each names its whole group.
struct alignas(16) Slice {
  Group group;
  int first_of_group;  // In the list.

  ARCWELD_DEVICE static int count(int rows, int most_rows) { return ceil_div(rows, most_rows); }

  // The `index`-th of a group's `count`.
  [[nodiscard]] ARCWELD_DEVICE Group rows(int index, int count) const {
    const int granules = ceil_div(group.rows(), kWidthGranule);
    const auto start = [&](int i) {
      return group.begin + (i * (granules / count) + min(i, granules % count)) * kWidthGranule;
    };
    return {group.index, start(index), min(start(index + 1), group.end)};
  }
};

// For a `Projection`: each slice meets each tile of its group's weight. A few slices run together and read it once.
template <class Loop>
struct ProjectionScheduler {
  const Slice* slices;
  Extent slice_count;
  int feature_tiles;
  int depth;
  unsigned* finished_jobs = nullptr;  // A word that holds 0, if the loop should keep the jobs in lockstep.

  ProjectionScheduler(const Slice* slices, Extent slice_count, int features, int depth)
      : slices(slices), slice_count(slice_count), feature_tiles(ceil_div(features, Loop::kRows)), depth(depth) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{slice_count.bound} * feature_tiles; }

  struct Jobs {
    const ProjectionScheduler& plan;
    int jobs;

    [[nodiscard]] ARCWELD_DEVICE int count() const { return jobs; }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const Slice slice = plan.slices[job / plan.feature_tiles];
      const int slices = Slice::count(slice.group.rows(), Loop::kCols);
      const GridPlace place = place_in_bands(job - slice.first_of_group * plan.feature_tiles, slices,
                                             plan.feature_tiles, kLeastBandRows / Loop::kCols);
      visit(Tile{.row = place.col * Loop::kRows, .depth = plan.depth, .group = slice.rows(place.row, slices)});
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, slice_count.get() * feature_tiles}; }
};

// For `OuterSums`: every group has the same tiles, as deep as it has rows. `Groups` gives `count` and `owned(index)`.
template <class Loop, class Groups>
struct OuterSumScheduler {
  Groups groups;
  int row_tiles;
  int col_tiles;

  OuterSumScheduler(const Groups& groups, int rows, int cols)
      : groups(groups), row_tiles(ceil_div(rows, Loop::kRows)), col_tiles(ceil_div(cols, Loop::kCols)) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{groups.count} * row_tiles * col_tiles; }

  [[nodiscard]] ARCWELD_DEVICE const OuterSumScheduler& resolve() const { return *this; }
  [[nodiscard]] ARCWELD_DEVICE int count() const { return groups.count * row_tiles * col_tiles; }

  template <class Visit>
  ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
    const int index = job / (row_tiles * col_tiles);
    const auto [begin, end] = groups.owned(index);
    const GridPlace place =
        place_in_bands(job - index * row_tiles * col_tiles, row_tiles, col_tiles, kLeastBandRows / Loop::kRows);
    visit(Tile{.row = place.row * Loop::kRows,
               .col = place.col * Loop::kCols,
               .depth = end - begin,
               .group = {index, begin, end}});
  }
};

}  // namespace arcweld::gemm
