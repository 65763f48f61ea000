// The portable main loop, for sm_80 and later: cp.async and mma.sync, or plain FMAs for fp32. It takes any strides.
//
// A worker is one block of four warps, and owns a 128x128 tile. All threads fill a ring of stages, and each warp sums
// two strips of 16 whole rows, so that epilogues see the same fragments as on Hopper.
#pragma once

#include "core/long_sum.h"
#include "cuda/ptx_sm80.cuh"
#include "cuda/runtime.cuh"
#include "gemm/product.cuh"

namespace arcweld::gemm {
namespace portable {

inline constexpr int kTileSize = 128;
inline constexpr int kThreads = gpu::kWarpgroupSize;
inline constexpr int kStages = 4;

template <class T>
inline constexpr int kStepDepth = 64 / static_cast<int>(sizeof(T));

using Sums = Fragment<2, kTileSize>;

// Whether every row can be accessed in aligned pieces of `elements`.
template <class T>
ARCWELD_DEVICE bool has_aligned_rows(const Matrix<T>& matrix, int elements) {
  return matrix.col_stride == 1 && matrix.row_stride % elements == 0 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % (elements * sizeof(T)) == 0;
}

// One step of one operand, the way round that it is stored. Rows are padded by 16 bytes to spread them over the banks.
template <class T, Major kMajor>
class alignas(16) OperandStage {
 public:
  // A thread moves the same 16 bytes of every `kRowsPerPass`-th row.
  ARCWELD_DEVICE void load(const Matrix<const T>& matrix, int outer, int depth) {
    const int first_row = kTransposed ? depth : outer;
    const int first_col = kTransposed ? outer : depth;
    const int own_row = gpu::thread_index() / kVectorsPerRow;
    const int col = gpu::thread_index() % kVectorsPerRow * kVector;
    const bool is_aligned = has_aligned_rows(matrix, kVector);
    if (is_aligned && first_row + kRows <= matrix.rows && first_col + kCols <= matrix.cols) {
      const T* source = matrix.at(first_row + own_row) + first_col + col;
#pragma unroll
      for (int pass = 0; pass < kRows; pass += kRowsPerPass) {
        gpu::copy_async_16(&values_[own_row + pass][col], source + pass * matrix.row_stride);
      }
      return;
    }
#pragma unroll 1
    for (int row = own_row; row < kRows; row += kRowsPerPass) {
      const int inside = first_row + row < matrix.rows ? max(0, min(kVector, matrix.cols - first_col - col)) : 0;
      const T* source = inside > 0 ? matrix.at(first_row + row, first_col + col) : matrix.data;
      if (is_aligned && inside == kVector) {
        gpu::copy_async_16(&values_[row][col], source);
      } else {
        gpu::Vector<T> vector;
#pragma unroll
        for (int i = 0; i < kVector; ++i) vector.values[i] = i < inside ? source[i * matrix.col_stride] : T{0.0F};
        *reinterpret_cast<gpu::Vector<T>*>(&values_[row][col]) = vector;
      }
    }
  }

  [[nodiscard]] ARCWELD_DEVICE const T& at(int outer, int depth) const {
    return kTransposed ? values_[depth][outer] : values_[outer][depth];
  }

  // Lanes 8m to 8m + 7 give the corner of the m-th 8x8 matrix.
  ARCWELD_DEVICE void load_matrices(uint32_t (&out)[4], int outer, int depth) const {
    const int line = gpu::lane_index() % 8;
    gpu::load_matrices<kTransposed>(out, kTransposed ? &at(outer, depth + line) : &at(outer + line, depth));
  }

 private:
  static constexpr bool kTransposed = kMajor == Major::kOuter;
  static constexpr int kVector = gpu::kVectorSize<T>;
  static constexpr int kRows = kTransposed ? kStepDepth<T> : kTileSize;
  static constexpr int kCols = kTransposed ? kTileSize : kStepDepth<T>;
  static constexpr int kVectorsPerRow = kCols / kVector;
  static constexpr int kRowsPerPass = kThreads / kVectorsPerRow;
  static_assert(kDepthGranule % kStepDepth<T> == 0);

  T values_[kRows][kCols + kVector];
};

template <class Product>
struct Stage {
  using T = Product::Element;

  OperandStage<T, Product::kMajorA> a;
  OperandStage<T, Product::kMajorB> b;

  ARCWELD_DEVICE void multiply_on_tensor_cores(Sums& sums) const {
    const int odd_matrix = gpu::lane_index() / 8 % 2 * 8;
    const int late_matrix = gpu::lane_index() / 16 * 8;
#pragma unroll
    for (int depth = 0; depth < kStepDepth<T>; depth += 16) {
      uint32_t rows[Sums::kStrips][4];
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        const int first_row = strip * Sums::kStripRows + gpu::warp_index() * 16;
        a.load_matrices(rows[strip], first_row + odd_matrix, depth + late_matrix);
      }
#pragma unroll
      for (int col = 0; col < kTileSize; col += 16) {
        uint32_t cols[4];
        b.load_matrices(cols, col + late_matrix, depth + odd_matrix);
#pragma unroll
        for (int strip = 0; strip < Sums::kStrips; ++strip) {
          gpu::mma_16x8x16<T>(&sums.strips[strip][col / 2], rows[strip], &cols[0]);
          gpu::mma_16x8x16<T>(&sums.strips[strip][col / 2 + 4], rows[strip], &cols[2]);
        }
      }
    }
  }

  // Four depths at a time, so that a depth-major operand is read 16 bytes at once.
  ARCWELD_DEVICE void multiply_exactly(Sums& sums) const {
#pragma unroll 1
    for (int depth = 0; depth < kStepDepth<T>; depth += 4) {
      sums.transform([&](float sum, int r, int c) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum = fmaf(a.at(Sums::row(r), depth + i), b.at(Sums::col(c), depth + i), sum);
        return sum;
      });
    }
  }
};

// Keeps the chains of a deep fp32 sum short. The sums fill the registers, so their totals are in local memory.
class Totals {
 public:
  static constexpr int kChainSteps = kLongestChain / kStepDepth<float>;

  ARCWELD_DEVICE void before_step(int step, Sums& sums) {
    if (step == 0 || step % kChainSteps != 0) return;
    sums.transform([&](float sum, int r, int c) {
      float total = step == kChainSteps ? 0.0F : totals_[r][c];
      carry_over(sum, total);
      totals_[r][c] = total;
      return sum;
    });
  }

  ARCWELD_DEVICE void finish(int steps, Sums& sums) const {
    if (steps > kChainSteps) sums.transform([&](float sum, int r, int c) { return sum + totals_[r][c]; });
  }

 private:
  volatile float totals_[Sums::kOwnRows][Sums::kOwnCols];
};

template <class Product>
ARCWELD_DEVICE void multiply(const Product& product, const Tile& tile, Sums& sums) {
  using T = Product::Element;
  auto& stages = gpu::dynamic_shared<Stage<Product>[kStages]>();
  const int steps = ceil_div(tile.depth, kStepDepth<T>);
  sums.clear();
  [[maybe_unused]] Totals totals;
  // Loads run kStages - 1 steps ahead. The barrier both shows a step's data and frees the stage of the step before.
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    gpu::await_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      const int depth = tile.depth_start + ahead * kStepDepth<T>;
      stages[ahead % kStages].a.load(part(product.a, tile.group), tile.row, depth);
      stages[ahead % kStages].b.load(part(product.b, tile.group), tile.col, depth);
    }
    gpu::commit_copies();
    if (step < 0) continue;
    if constexpr (std::is_same_v<T, float>) {
      totals.before_step(step, sums);
      stages[step % kStages].multiply_exactly(sums);
    } else {
      stages[step % kStages].multiply_on_tensor_cores(sums);
    }
  }
  if constexpr (std::is_same_v<T, float>) totals.finish(steps, sums);
}

// `out` has contiguous rows.
template <class T>
ARCWELD_DEVICE void store(const Matrix<T>& out, const Tile& tile, Sums& sums) {
  const bool in_pairs = has_aligned_rows(out, 2) && tile.col + kTileSize <= out.cols;
#pragma unroll
  for (int r = 0; r < Sums::kOwnRows; ++r) {
    if (tile.row + Sums::row(r) >= out.rows) continue;
    T* row = out.at(tile.row + Sums::row(r), tile.col);
    if (in_pairs) {
#pragma unroll
      for (int c = 0; c < Sums::kOwnCols; c += 2) {
        *reinterpret_cast<gpu::Vector<T, 2>*>(row + Sums::col(c)) = {T{sums.at(r, c)}, T{sums.at(r, c + 1)}};
      }
    } else {
#pragma unroll
      for (int c = 0; c < Sums::kOwnCols; ++c) {
        if (tile.col + Sums::col(c) < out.cols) row[Sums::col(c)] = T{sums.at(r, c)};
      }
    }
  }
}

template <class T>
ARCWELD_DEVICE void store_transposed(const Matrix<T>& out, const Tile& tile, Sums& sums) {
#pragma unroll
  for (int c = 0; c < Sums::kOwnCols; ++c) {
    if (tile.col + Sums::col(c) >= out.rows) continue;
    T* row = out.at(tile.col + Sums::col(c)) + tile.row;
#pragma unroll
    for (int r = 0; r < Sums::kOwnRows; ++r) {
      if (tile.row + Sums::row(r) < out.cols) row[Sums::row(r)] = T{sums.at(r, c)};
    }
  }
}

template <class Product, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    product_kernel(const __grid_constant__ Product product, const __grid_constant__ Scheduler scheduler,
                   const __grid_constant__ Epilogue epilogue) {
  gpu::await_previous_kernel();
  const auto jobs = scheduler.resolve();
  if (gpu::block_index() >= jobs.count()) return;
  typename Epilogue::Carry carry;
  jobs.for_each_tile(gpu::block_index(), [&](const Tile& tile) {
    Sums sums;
    multiply(product, tile, sums);
    epilogue(tile, sums, carry);
    if constexpr (Epilogue::kStoresTile && Product::kIsTransposed) {
      store_transposed(part(product.out, tile.group), tile, sums);
    } else if constexpr (Epilogue::kStoresTile) {
      store(part(product.out, tile.group), tile, sums);
    }
  });
}

}  // namespace portable

struct PortableLoop {
  static constexpr int kRows = portable::kTileSize;
  static constexpr int kCols = portable::kTileSize;
  static constexpr int kInterleave = 1;

  // How many run at once, where shared memory allows two on an SM.
  static int workers(Device device) { return 2 * gpu::multiprocessor_count(device); }

  // Each block has one job, so the hardware deals them out.
  template <class Product, class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const Product& product,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    stream.launch(portable::product_kernel<Product, Scheduler, Epilogue>,
                  {.blocks = scheduler.most_jobs(),
                   .threads = portable::kThreads,
                   .shared_bytes = portable::kStages * sizeof(portable::Stage<Product>)},
                  product, scheduler, epilogue);
  }
};

}  // namespace arcweld::gemm
