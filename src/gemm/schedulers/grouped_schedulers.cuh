// Cuts grouped GEMMs into jobs of one tile. Only the device knows the groups' sizes.
#pragma once

#include "gemm/problems.cuh"
#include "gemm/schedulers/bands.cuh"
#include "gemm/schedulers/scheduler.cuh"

namespace arcweld::gemm {

// A group's rows are cut into the fewest segments that fit a tile, about equal, in multiples of `kWidthGranule`.
// Segments are listed in the groups' order, and each names its whole group.
struct alignas(16) Segment {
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

// Each segment meets each tile of its group's weight. A few segments run together and read it once.
template <class Mainloop>
struct MGroupedScheduler {
  using TiledFor = Mainloop;

  const Segment* segments;
  Extent segment_count;
  int feature_tiles;
  int k_size;
  unsigned* finished_jobs = nullptr;  // A word that holds 0, if the mainloop should keep the jobs in lockstep.

  MGroupedScheduler(const Segment* segments, Extent segment_count, int features, int k_size)
      : segments(segments),
        segment_count(segment_count),
        feature_tiles(ceil_div(features, Mainloop::kTileM)),
        k_size(k_size) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{segment_count.bound} * feature_tiles; }

  struct Jobs {
    const MGroupedScheduler& plan;
    int jobs;

    [[nodiscard]] ARCWELD_DEVICE int count() const { return jobs; }

    template <class Visit>
    ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
      const Segment segment = plan.segments[job / plan.feature_tiles];
      const int segments = Segment::count(segment.group.rows(), Mainloop::kTileN);
      const GridPlace place = place_in_bands(job - segment.first_of_group * plan.feature_tiles, segments,
                                             plan.feature_tiles, kLeastBandRows / Mainloop::kTileN);
      visit(
          Tile{.row = place.col * Mainloop::kTileM, .k_size = plan.k_size, .group = segment.rows(place.row, segments)});
    }
  };

  [[nodiscard]] ARCWELD_DEVICE Jobs resolve() const { return {*this, segment_count.get() * feature_tiles}; }
};

// Every group has the same tiles, and its rows are their K. `Groups` gives `count` and `owned(index)`.
template <class Mainloop, class Groups>
struct KGroupedScheduler {
  using TiledFor = Mainloop;

  Groups groups;
  int row_tiles;
  int col_tiles;

  KGroupedScheduler(const Groups& groups, int rows, int cols)
      : groups(groups), row_tiles(ceil_div(rows, Mainloop::kTileM)), col_tiles(ceil_div(cols, Mainloop::kTileN)) {}

  [[nodiscard]] int64_t most_jobs() const { return int64_t{groups.count} * row_tiles * col_tiles; }

  [[nodiscard]] ARCWELD_DEVICE const KGroupedScheduler& resolve() const { return *this; }
  [[nodiscard]] ARCWELD_DEVICE int count() const { return groups.count * row_tiles * col_tiles; }

  template <class Visit>
  ARCWELD_DEVICE void for_each_tile(int job, const Visit& visit) const {
    const int index = job / (row_tiles * col_tiles);
    const auto [begin, end] = groups.owned(index);
    const GridPlace place =
        place_in_bands(job - index * row_tiles * col_tiles, row_tiles, col_tiles, kLeastBandRows / Mainloop::kTileM);
    visit(Tile{.row = place.row * Mainloop::kTileM,
               .col = place.col * Mainloop::kTileN,
               .k_size = end - begin,
               .group = {index, begin, end}});
  }
};

}  // namespace arcweld::gemm
