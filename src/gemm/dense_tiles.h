// The tiles of Hopper's dense GEMM, and the choice among them. Each sums along all of K in the same order, so the
// choice may follow M, and a row's bits don't.
#pragma once

#include <algorithm>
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

// Cycles for one k-step of the whole GEMM. A block's is bound by its tensor cores, or by what it gets from L2.
inline int64_t step_cycles(TileShape tile, int rows, const Parts& parts, int multiprocessors) {
  constexpr int kOutputsPerCycle = 32;
  constexpr int kCyclesPerLoadedRow = 3;
  const int64_t blocks = int64_t{ceil_div(rows, tile.m * tile.cluster)} * tile.cluster * parts.tiles(tile.n);
  const int loaded_rows = std::min(rows, tile.m) + tile.n / tile.cluster;
  return ceil_div(blocks, multiprocessors) *
         std::max(tile.m * tile.n / kOutputsPerCycle, kCyclesPerLoadedRow * loaded_rows);
}

inline TileShape choose_tile(std::span<const TileShape> tiles, int rows, const Parts& parts, int multiprocessors) {
  return std::ranges::min(tiles, {}, [&](TileShape tile) { return step_cycles(tile, rows, parts, multiprocessors); });
}

}  // namespace arcweld::gemm
