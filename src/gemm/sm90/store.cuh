// Takes the consumers' accumulators from registers to global memory, through staging memory and TMA.
#pragma once

#include "cuda/floats.cuh"
#include "gemm/sm90/maps.cuh"
#include "gemm/sm90/roles.cuh"
#include "gemm/tile/tile.cuh"

namespace arcweld::gemm::sm90 {

// Rows of 64 elements, in units of 16 bytes. The swizzle XORs a unit's index with its row's.
template <int kRowCount>
struct StagedBox {
  static constexpr int kRows = kRowCount;
  static constexpr int kUnitsPerRow = 8;

  uint4 units[kRows][kUnitsPerRow];

  ARCWELD_DEVICE uint4& at(int row, int unit) { return units[row][unit ^ (row % kUnitsPerRow)]; }
};

// For consumers that take turns. Each warp has a box of its own. It sends its 16 rows of each strip, 64 columns at a
// time, and never waits for another warp.
class alignas(1024) WarpStaging {
 public:
  using Box = StagedBox<16>;

  template <class T, class Map, class Accumulator>
  ARCWELD_DEVICE void store(int consumer, const Map& map, const Tile& tile, const Accumulator& acc) {
    constexpr int kBoxesAcross = Accumulator::kCols / gpu::kBoxCols;
    Box& box = boxes_[consumer][gpu::warp_index_in_group()];
    const int first_row = tile.row + gpu::warp_index_in_group() * Box::kRows;
#pragma unroll
    for (int strip = 0; strip < Accumulator::kStrips; ++strip) {
#pragma unroll
      for (int across = 0; across < kBoxesAcross; ++across) {
        if (is_sender()) gpu::await_tma_store_reads<0>();
        __syncwarp();
        fill<T>(box, &acc.strips[strip][across * gpu::kBoxCols / 2]);
        gpu::publish_shared_to_tma();
        __syncwarp();
        if (is_sender()) {
          const int row = first_row + strip * Accumulator::kStripRows;
          gpu::tma_store(box_at<false>(map, tile.group, row, tile.col + across * gpu::kBoxCols), &box);
        }
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  ARCWELD_DEVICE static void drain() {
    if (is_sender()) gpu::await_tma_store_reads<0>();
  }

 private:
  ARCWELD_DEVICE static bool is_sender() { return gpu::lane_index() == 0; }

  // Each stmatrix writes 16 rows by two units.
  template <class T>
  ARCWELD_DEVICE static void fill(Box& box, const float* acc) {
#pragma unroll
    for (int unit = 0; unit < Box::kUnitsPerRow; unit += 2) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = gpu::pack_pair<T>(acc[4 * unit + 2 * i], acc[4 * unit + 2 * i + 1]);
      gpu::store_matrices<false>(&box.at(gpu::lane_index() % Box::kRows, unit + gpu::lane_index() / Box::kRows), pairs);
    }
  }

  Box boxes_[kConsumers][kWarpsPerWarpgroup];
};

}  // namespace arcweld::gemm::sm90
