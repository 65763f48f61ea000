// Lower triangular matrices of 64 rows, in blocks of 16, and their inverse. Products are mma.sync's in TF32, which has
// fp32's range for the decays, and three more bits than bf16.
#pragma once

#include "gemm/tile/tf32.cuh"
#include "linear_attention/chunked/tiles.cuh"

namespace arcweld::chunked {

inline constexpr int kBlockSize = gemm::sm90::kWarpRows;
inline constexpr int kBlocksPerSide = kChunk / kBlockSize;

ARCWELD_DEVICE float to_tf32(float value) {
  return __uint_as_float(gemm::tf32::round(__float_as_uint(value)) & 0xFFFFE000U);
}

// A warp's 16 rows of an accumulator, by 16 of its columns.
struct BlockSums {
  ARCWELD_DEVICE static BlockSums& of(SquareSums& sums, int block) {
    return reinterpret_cast<BlockSums*>(sums.strips[0])[block];
  }

  ARCWELD_DEVICE void round() {
#pragma unroll
    for (float& value : values) value = to_tf32(value);
  }

  float values[8];
};

// In shared memory. A lane's part of an accumulator is also its part of the transpose as mma.sync's B, if both operands
// take their k in the accumulator's order. So each lane reads back the place that it would write.
struct Block {
  ARCWELD_DEVICE float& at(int row, int col) {
    return reinterpret_cast<float*>(rows)[row * kBlockSize + col % 8 / 2 * 4 + col / 8 * 2 + col % 2];
  }

  // sums += left * this^T.
  ARCWELD_DEVICE void add_product(BlockSums& sums, const BlockSums& left) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto b = std::bit_cast<gpu::Vector<uint32_t>>(rows[half][gpu::lane_index()]);
      float* out = half == 0 ? sums.values : sums.values + 4;
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const auto bits = [&](int index) { return __float_as_uint(left.values[4 * step + index]); };
        const uint32_t a[] = {bits(0), bits(2), bits(1), bits(3)};
        gpu::mma_tf32_16x8x8(out[0], out[1], out[2], out[3], a, step == 0 ? b.values : b.values + 2);
      }
    }
  }

  // Replaces a strictly lower N by (I - N)^-1, in fp32. For a whole warp: a lane substitutes down one column.
  ARCWELD_DEVICE void invert() {
    const int col = gpu::lane_index() % kBlockSize;
    float column[kBlockSize];
#pragma unroll
    for (int row = 0; row < kBlockSize; ++row) {
      column[row] = row == col ? 1 : 0;
#pragma unroll
      for (int k = 0; k < row; ++k) column[row] = fmaf(at(row, k), column[k], column[row]);
    }
    __syncwarp();
    if (gpu::lane_index() >= kBlockSize) return;
#pragma unroll
    for (int row = 0; row < kBlockSize; ++row) at(row, col) = to_tf32(column[row]);
  }

  float4 rows[2][gpu::kWarpSize];
};

// `warp` is the caller's in its warpgroup, and is known to be uniform.
class Triangle {
 public:
  // A warp writes one of its blocks, from the `element(r, c)` of an accumulator.
  template <class Element>
  ARCWELD_DEVICE void fill(int warp, int col, const Element& element) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto at = [&](int c) { return to_tf32(element(r, 4 * col + c)); };
      block(warp, col).rows[r][gpu::lane_index()] = {at(0), at(1), at(2), at(3)};
    }
  }

  // The first step of `inverse`, after `fill` with a strictly lower N. The warps synchronise between the two.
  ARCWELD_DEVICE void invert_diagonal(int warp) {
    __syncwarp();
    block(warp, warp).invert();
  }

  // (I - N)^-T, by substitution over the blocks.
  ARCWELD_DEVICE SquareSums inverse(int warp) {
    SquareSums result{};
    result.transform([](float /*zero*/, int r, int c) { return lag(r, c) == 0 ? 1.0F : 0.0F; });
#pragma unroll
    for (int col = 0; col < kBlocksPerSide; ++col) {
      if (col < warp) continue;
      BlockSums& solved = BlockSums::of(result, col);
      BlockSums known = solved;
      add_products(known, result, warp, col, col);
      known.round();
      solved = {};
      block(col, col).add_product(solved, known);
      solved.round();
    }
    return result;
  }

  // upper * this^T.
  ARCWELD_DEVICE SquareSums multiply(int warp, SquareSums& upper) {
    SquareSums result{};
#pragma unroll
    for (int col = 0; col < kBlocksPerSide; ++col) add_products(BlockSums::of(result, col), upper, warp, col, col + 1);
    return result;
  }

 private:
  ARCWELD_DEVICE Block& block(int row, int col) { return blocks_[row * (row + 1) / 2 + col]; }

  // With the first `count` blocks of a row. A warp's rows of `upper` are 0 before its own block.
  ARCWELD_DEVICE void add_products(BlockSums& sums, SquareSums& upper, int warp, int row, int count) {
#pragma unroll
    for (int k = 0; k < count; ++k) {
      if (k >= warp) block(row, k).add_product(sums, BlockSums::of(upper, k));
    }
  }

  Block blocks_[kBlocksPerSide * (kBlocksPerSide + 1) / 2];
};

}  // namespace arcweld::chunked
