// Fills an MN-major shared tile from rows that lie anywhere. Hopper's TMA can't, so the gatherers do it by cp.async.
//
// A warp owns 32 of a k-step's rows, which are a line of each panel. A team of eight lanes copies every fourth of them,
// 16 bytes for each lane, and each lane looks up the source of one of its team's rows.
#pragma once

#include <array>

#include "gemm/sm90/k_step.cuh"
#include "gemm/sm90/roles.cuh"

namespace arcweld::gemm::sm90 {

template <class Shared, class T>
class RowGather {
  static constexpr int kStepK = Shared::Step::kK;
  static_assert(Shared::kIsMNMajor && kStepK == kGatherWarps * gpu::kWarpSize);

 public:
  // A load returns only after the copies before it. So sources are read for several k-steps at once, a batch ahead.
  static constexpr int kBatch = 4;
  using Sources = std::array<int, kBatch>;

  ARCWELD_DEVICE RowGather(const Gathered<T>& rows, const Tile& tile, int warp)
      : rows_(rows), group_(tile.group), first_row_(warp * gpu::kWarpSize), col_(tile.row + unit() * kUnitCols) {}

  // Of the k-steps from `k` on. Outside the group they are -1.
  [[nodiscard]] ARCWELD_DEVICE Sources load_sources(int k) const {
    Sources sources;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = k + i * kStepK + first_row_ + kTeams * unit() + team();
      sources[i] = row >= 0 && row < group_.rows() ? rows_.sources[group_.begin + row] : -1;
    }
    return sources;
  }

  // Whatever lies outside the matrix arrives as zeros.
  ARCWELD_DEVICE void copy(Shared& shared, int source) const {
    const Matrix<T>& matrix = rows_.whole;
    const auto* column = gpu::computed_here(reinterpret_cast<const std::byte*>(matrix.data + col_));
    const auto row_bytes = gpu::computed_here(static_cast<uint32_t>(matrix.row_stride * sizeof(T)));
    // The swizzle XORs a unit's index with its line's. So a team's lines have two patterns, in turn.
    const uint32_t even = gpu::computed_here(gpu::shared_address(shared.at(first_row_)) + team() * kSwizzleBytes +
                                             (unit() ^ team()) * kUnitBytes);
    const uint32_t odd = even ^ kTeams * kUnitBytes;
    // Shuffles and copies share a queue, so a shuffle between two copies would make the second wait for the first.
    uint32_t rows[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) rows[i] = __shfl_sync(gpu::kAllLanes, source, i, kUnits);
#pragma unroll
    for (int panel = 0; panel < Shared::kSizeMN; panel += kUnits * kUnitCols) {
      const auto live_rows = static_cast<uint32_t>(col_ + panel < matrix.cols ? matrix.rows : 0);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        gpu::copy_async_or_zero((i % 2 == 0 ? even : odd) + (panel + i * kTeams) * kSwizzleBytes,
                                column + uint64_t{rows[i]} * row_bytes + panel * sizeof(T), rows[i] < live_rows);
      }
    }
  }

 private:
  static constexpr int kUnitBytes = 16;
  static constexpr int kUnitCols = kUnitBytes / sizeof(T);
  static constexpr int kUnits = kSwizzleBytes / kUnitBytes;
  static constexpr int kTeams = gpu::kWarpSize / kUnits;

  ARCWELD_DEVICE static int unit() { return gpu::lane_index() % kUnits; }
  ARCWELD_DEVICE static int team() { return gpu::lane_index() / kUnits; }

  const Gathered<T>& rows_;
  Group group_;
  int first_row_;
  int col_;
};

}  // namespace arcweld::gemm::sm90
