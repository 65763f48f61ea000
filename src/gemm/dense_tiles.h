// The tiles of Hopper's dense GEMM, and the choice among them. Each sums along all of K in the same order, so the
// choice may follow M, and a row's bits don't.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "gemm/dense_operands.h"

namespace arcweld::gemm {

// Of one block. A cluster's blocks lie along M, and share B by multicast.
struct TileShape {
  int m;
  int n;
  int cluster;

  bool operator==(const TileShape&) const = default;
};

// The only one that is persistent, and so can hide an epilogue.
inline constexpr TileShape kLargeTile{128, 256, 2};
// Those from `kTilesForAnyMajor` on give a block less of B than one 64-column panel, so B must be K-major.
inline constexpr std::array<TileShape, 5> kTiles{{kLargeTile, {128, 128, 2}, {64, 64, 1}, {128, 64, 2}, {64, 32, 1}}};
inline constexpr size_t kTilesForAnyMajor = 3;

// Cycles for one k-step of the whole GEMM, fitted to an H100 from 1 to 2,048 rows. A multiprocessor is bound by its
// tensor cores, or with little to do by the latency of a step. All of them share L2, and the two costs overlap in part.
inline double step_cycles(TileShape tile, int rows, const Parts& parts, int multiprocessors) {
  constexpr int kOutputsPerCycle = 32;
  constexpr int kLatency = 256;
  constexpr int kLatencyPerColumn = 2;
  constexpr double kCyclesPerLoadedRow = 2.5;
  const int64_t clusters_down = ceil_div(rows, tile.m * tile.cluster);
  const int64_t tiles_across = parts.tiles(tile.n);
  const int64_t waves = ceil_div(clusters_down * tile.cluster * tiles_across, multiprocessors);
  const int64_t multiplying =
      std::max<int64_t>(waves * (tile.m * tile.n / kOutputsPerCycle), kLatency + kLatencyPerColumn * tile.n);
  const int64_t loaded_rows = tiles_across * (rows + clusters_down * tile.n);
  return std::hypot(multiplying, kCyclesPerLoadedRow * static_cast<double>(loaded_rows) / multiprocessors);
}

inline TileShape choose_tile(std::span<const TileShape> tiles, int rows, const Parts& parts, int multiprocessors) {
  return std::ranges::min(tiles, {}, [&](TileShape tile) { return step_cycles(tile, rows, parts, multiprocessors); });
}

// Whether to take the large tile, with the epilogue inside. A smaller one leaves that to a second kernel, which with a
// shallow K costs more than the tile saves. Fitted to an H100 from 16 to 4,096 rows, and K from 576 to 5,120.
inline bool fuses_epilogue(std::span<const TileShape> tiles, int rows, const Parts& parts, int64_t k_steps,
                           int multiprocessors) {
  constexpr int kLastEpilogueCycles = 6000;  // No next tile hides it.
  constexpr double kOutputsPerCycle = 2;     // In the second kernel, on each multiprocessor.
  const TileShape quickest = choose_tile(tiles, rows, parts, multiprocessors);
  const auto cycles = [&](TileShape tile) {
    return static_cast<double>(k_steps) * step_cycles(tile, rows, parts, multiprocessors);
  };
  const double second_kernel = static_cast<double>(rows) * parts.joined_width() / (kOutputsPerCycle * multiprocessors);
  return quickest == kLargeTile || cycles(kLargeTile) + kLastEpilogueCycles <= cycles(quickest) + second_kernel;
}

// A last wave that would leave most multiprocessors idle is quicker as a GEMM of its own, on smaller tiles. Gives the
// rows ahead of that tail, or all of them.
inline int rows_before_tail(std::span<const TileShape> tiles, int rows, const Parts& parts, int64_t k_steps,
                            int multiprocessors) {
  constexpr int kLaunchCycles = 6000;  // A kernel's ramps, which nothing hides.
  constexpr int kJobRows = kLargeTile.m * kLargeTile.cluster;
  const int64_t workers = multiprocessors / kLargeTile.cluster;
  const int64_t across = parts.tiles(kLargeTile.n);
  const int64_t ahead = ceil_div(rows, kJobRows) * across / workers * workers / across * kJobRows;
  if (ahead == 0 || ahead >= rows) return rows;
  const auto cycles = [&](int64_t count) {
    const auto own = static_cast<int>(count);
    return static_cast<double>(k_steps) *
           step_cycles(choose_tile(tiles, own, parts, multiprocessors), own, parts, multiprocessors);
  };
  return cycles(ahead) + cycles(rows - ahead) + kLaunchCycles < cycles(rows) ? static_cast<int>(ahead) : rows;
}

}  // namespace arcweld::gemm
