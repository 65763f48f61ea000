// The portable main loop, for sm_80 and later: cp.async and mma.sync. It takes any strides.
//
// A worker is one block of four warps, and owns a 128x128 tile. All threads fill a ring of stages, and each warp sums
// two strips of 16 whole rows, so that epilogues see the same fragments as on Hopper.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/portable_operand.cuh"
#include "gemm/tf32.cuh"

namespace arcweld::gemm {
namespace portable {

inline constexpr int kStages = 2;  // With more, an A100's multiprocessor has no room for two blocks.

using Sums = Fragment<2, kTileSize>;

template <class Product>
struct Stage {
  using T = Product::Element;
  using A = OperandStage<T, Product::kMajorA>;
  using B = OperandStage<T, Product::kMajorB>;

  // Starts one group of copies, which is empty after the tile's last step.
  ARCWELD_DEVICE void load(const Product& product, const Tile& tile, int step) {
    if (const int depth = step * kStepDepth<T>; depth < tile.depth) {
      a.load(part(product.a, tile.group), tile.row, tile.depth_start + depth);
      b.load(part(product.b, tile.group), tile.col, tile.depth_start + depth);
    }
    gpu::commit_copies();
  }

  A a;
  B b;
};

// A warp's 16 rows by 16 columns, from `read_rows` and `read_cols`.
template <class Stage>
ARCWELD_DEVICE void multiply_square(float* sums, const uint32_t (&rows)[4], const uint32_t (&cols)[4]) {
  if constexpr (sizeof(typename Stage::T) == 2) {
    gpu::mma_16x8x16<typename Stage::T>(&sums[0], rows, &cols[0]);
    gpu::mma_16x8x16<typename Stage::T>(&sums[4], rows, &cols[2]);
  } else if constexpr (Stage::B::kReadsWords) {
    gpu::mma_tf32_16x8x8(sums[0], sums[4], sums[2], sums[6], rows, &cols[0]);
    gpu::mma_tf32_16x8x8(sums[1], sums[5], sums[3], sums[7], rows, &cols[2]);
  } else {
    gpu::mma_tf32_16x8x8(sums[0], sums[1], sums[2], sums[3], rows, &cols[0]);
    gpu::mma_tf32_16x8x8(sums[4], sums[5], sums[6], sums[7], rows, &cols[2]);
  }
}

// One step in one product: of 16-bit operands, or of floats rounded to TF32.
template <class Stage>
ARCWELD_DEVICE void multiply_whole(const Stage& stage, Sums& sums) {
  using T = Stage::T;
#pragma unroll
  for (int depth = 0; depth < kStepDepth<T>; depth += kMmaDepth<T>) {
    uint32_t rows[Sums::kStrips][4];
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      stage.a.read_rows(rows[strip], strip * Sums::kStripRows, depth);
      if constexpr (std::is_same_v<T, float>) tf32::round(rows[strip]);
    }
#pragma unroll
    for (int col = 0; col < kTileSize; col += 16) {
      uint32_t cols[4];
      stage.b.read_cols(cols, col, depth);
      if constexpr (std::is_same_v<T, float>) tf32::round(cols);
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        multiply_square<Stage>(&sums.strips[strip][col / 2], rows[strip], cols);
      }
    }
  }
}

// One step of floats in three products.
template <class Stage>
ARCWELD_DEVICE void multiply_parts(const Stage& stage, Sums& sums) {
  constexpr int kMmas = kStepDepth<float> / kMmaDepth<float>;
  uint32_t whole[4];
  tf32::Parts rows[kMmas][Sums::kStrips];
#pragma unroll
  for (int mma = 0; mma < kMmas; ++mma) {
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      stage.a.read_rows(whole, strip * Sums::kStripRows, mma * kMmaDepth<float>);
      rows[mma][strip] = tf32::Parts(whole);
    }
  }
#pragma unroll
  for (int col = 0; col < kTileSize; col += 16) {
    float corrections[Sums::kStrips][8] = {};
    float leading[Sums::kStrips][8] = {};
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      stage.b.read_cols(whole, col, mma * kMmaDepth<float>);
      const tf32::Parts cols(whole);
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        multiply_square<Stage>(corrections[strip], rows[mma][strip].low, cols.high);
        multiply_square<Stage>(corrections[strip], rows[mma][strip].high, cols.low);
        multiply_square<Stage>(leading[strip], rows[mma][strip].high, cols.high);
      }
    }
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      tf32::add_corrections(&sums.strips[strip][col / 2], corrections[strip]);
      tf32::add_leading(&sums.strips[strip][col / 2], leading[strip]);
    }
  }
}

template <class Product>
ARCWELD_DEVICE void multiply(const Product& product, const Tile& tile, Sums& sums) {
  using T = Product::Element;
  auto& stages = gpu::dynamic_shared<Stage<Product>[kStages]>();
  const int steps = ceil_div(tile.depth, kStepDepth<T>);
  sums.clear();
  [[maybe_unused]] tf32::Totals<Sums> totals;
  // Loads run kStages - 1 steps ahead. The barrier both shows a step's data and frees the stage of the step before.
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    gpu::await_copies<kStages - 2>();
    __syncthreads();
    const int ahead = step + kStages - 1;
    stages[ahead % kStages].load(product, tile, ahead);
    if (step < 0) continue;
    if constexpr (std::is_same_v<T, float>) {
      totals.before_step(step, sums);
      if (!tf32::is_allowed(product)) {
        multiply_parts(stages[step % kStages], sums);
        continue;
      }
    }
    multiply_whole(stages[step % kStages], sums);
  }
  if constexpr (std::is_same_v<T, float>) totals.finish(steps, sums);
}

// How this loop sums a tile. Hopper's loop for floats has its own way, and shares all that follows.
struct WarpProducts {
  template <class Product>
  using Shared = Stage<Product>[kStages];

  template <class Product>
  ARCWELD_DEVICE static void sum(const Product& product, const Tile& tile, Sums& sums) {
    multiply(product, tile, sums);
  }
};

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

template <class Products, class Product, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    product_kernel(const __grid_constant__ Product product, const __grid_constant__ Scheduler scheduler,
                   const __grid_constant__ Epilogue epilogue) {
  gpu::await_previous_kernel();
  const auto jobs = scheduler.resolve();
  if (gpu::block_index() >= jobs.count()) return;
  typename Epilogue::Carry carry;
  jobs.for_each_tile(gpu::block_index(), [&](const Tile& tile) {
    Sums sums;
    Products::sum(product, tile, sums);
    epilogue(tile, sums, carry);
    if constexpr (Epilogue::kStoresTile && Product::kIsTransposed) {
      store_transposed(part(product.out, tile.group), tile, sums);
    } else if constexpr (Epilogue::kStoresTile) {
      store(part(product.out, tile.group), tile, sums);
    }
  });
}

template <class Products>
struct Loop {
  static constexpr int kRows = kTileSize;
  static constexpr int kCols = kTileSize;
  static constexpr int kInterleave = 1;

  // How many run at once, where shared memory allows two on an SM.
  static int workers(Device device) { return 2 * gpu::multiprocessor_count(device); }

  // Each block has one job, so the hardware deals them out.
  template <class Product, class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const Product& product,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    stream.launch(product_kernel<Products, Product, Scheduler, Epilogue>,
                  {.blocks = scheduler.most_jobs(),
                   .threads = kThreads,
                   .shared_bytes = sizeof(typename Products::template Shared<Product>)},
                  product, scheduler, epilogue);
  }
};

}  // namespace portable

using PortableLoop = portable::Loop<portable::WarpProducts>;

}  // namespace arcweld::gemm
