// Takes a fragment from registers to global memory, through TMA.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/ptx_sm90.cuh"
#include "cuda/tensor_map.cuh"
#include "gemm/product.cuh"

namespace arcweld::gemm::sm90 {

// One warp's own staging memory. The warp sends its 16 rows of each strip in boxes of 64 columns, and never waits for
// another warp.
template <int kBoxes>
class alignas(1024) WarpStaging {
 public:
  template <class T>
  static CUtensorMap tensor_map(const Matrix<T>& matrix) {
    return gpu::make_tensor_map(matrix, kBoxRows);
  }

  template <class T, class Fragment>
  ARCWELD_DEVICE void store(const CUtensorMap& map, const Tile& tile, const Fragment& sums) {
    constexpr int kBoxesAcross = Fragment::kCols / gpu::kBoxCols;
    static_assert(kBoxesAcross % kBoxes == 0, "each tile must start on the first box");
    const int first_row = tile.row + gpu::warp_index_in_group() * kBoxRows;
#pragma unroll
    for (int strip = 0; strip < Fragment::kStrips; ++strip) {
#pragma unroll
      for (int across = 0; across < kBoxesAcross; ++across) {
        Box& box = boxes_[across % kBoxes];
        if (is_sender()) gpu::await_tma_store_reads<kBoxes - 1>();
        __syncwarp();
        fill<T>(box, &sums.strips[strip][across * gpu::kBoxCols / 2]);
        gpu::publish_shared_to_tma();
        __syncwarp();
        if (is_sender()) {
          gpu::tma_store(map, first_row + strip * Fragment::kStripRows, tile.col + across * gpu::kBoxCols, box);
        }
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  ARCWELD_DEVICE static void drain() {
    if (is_sender()) gpu::await_tma_store_reads<0>();
  }

 private:
  static constexpr int kBoxRows = 16;
  static constexpr int kUnitsPerRow = 8;
  using Box = uint4[kBoxRows][kUnitsPerRow];

  ARCWELD_DEVICE static bool is_sender() { return gpu::lane_index() == 0; }

  // Each stmatrix writes 16 rows by two 16-byte units. The swizzle XORs a unit's index with its row's.
  template <class T>
  ARCWELD_DEVICE static void fill(Box& box, const float* sums) {
    const int row = gpu::lane_index() % kBoxRows;
#pragma unroll
    for (int unit = 0; unit < kUnitsPerRow; unit += 2) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = gpu::pack_pair<T>(sums[4 * unit + 2 * i], sums[4 * unit + 2 * i + 1]);
      gpu::store_matrices(&box[row][(unit + gpu::lane_index() / kBoxRows) ^ (row % kUnitsPerRow)], pairs);
    }
  }

  Box boxes_[kBoxes];
};

}  // namespace arcweld::gemm::sm90
