// The portable mainloop, for sm_80 and later: cp.async and mma.sync. It takes any strides.
//
// A worker is one block of four warps, and owns a 128x128 tile. All threads fill a ring of stages, and each warp sums
// two strips of 16 whole rows, so that epilogues see the same fragments as on Hopper.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/portable/shared_tile.cuh"
#include "gemm/tile/tf32.cuh"

namespace arcweld::gemm {
namespace portable {

inline constexpr int kStages = 2;  // With more, an A100's multiprocessor has no room for two blocks.

using Acc = Accumulator<2, kTileSize>;

template <class Problem>
struct Stage {
  using T = Problem::Element;
  using A = SharedTile<T, Problem::kMajorA>;
  using B = SharedTile<T, Problem::kMajorB>;

  // Starts one group of copies, which is empty after the tile's last step.
  ARCWELD_DEVICE void load(const Problem& problem, const Tile& tile, int step) {
    if (const int k = step * kStepK<T>; k < tile.k_size) {
      a.load(of_group(problem.a, tile.group), tile.row, tile.k_start + k);
      b.load(of_group(problem.b, tile.group), tile.col, tile.k_start + k);
    }
    gpu::commit_copies();
  }

  A a;
  B b;
};

// A warp's 16 rows by 16 columns, from `read_rows` and `read_cols`.
template <class Stage>
ARCWELD_DEVICE void multiply_square(float* acc, const uint32_t (&rows)[4], const uint32_t (&cols)[4]) {
  if constexpr (sizeof(typename Stage::T) == 2) {
    gpu::mma_16x8x16<typename Stage::T>(&acc[0], rows, &cols[0]);
    gpu::mma_16x8x16<typename Stage::T>(&acc[4], rows, &cols[2]);
  } else if constexpr (Stage::B::kReadsWords) {
    gpu::mma_tf32_16x8x8(acc[0], acc[4], acc[2], acc[6], rows, &cols[0]);
    gpu::mma_tf32_16x8x8(acc[1], acc[5], acc[3], acc[7], rows, &cols[2]);
  } else {
    gpu::mma_tf32_16x8x8(acc[0], acc[1], acc[2], acc[3], rows, &cols[0]);
    gpu::mma_tf32_16x8x8(acc[4], acc[5], acc[6], acc[7], rows, &cols[2]);
  }
}

// One step in one product: of 16-bit operands, or of floats rounded to TF32.
template <class Stage>
ARCWELD_DEVICE void multiply_whole(const Stage& stage, Acc& acc) {
  using T = Stage::T;
#pragma unroll
  for (int k = 0; k < kStepK<T>; k += kMmaK<T>) {
    uint32_t rows[Acc::kStrips][4];
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
      stage.a.read_rows(rows[strip], strip * Acc::kStripRows, k);
      if constexpr (std::is_same_v<T, float>) tf32::round(rows[strip]);
    }
#pragma unroll
    for (int col = 0; col < kTileSize; col += 16) {
      uint32_t cols[4];
      stage.b.read_cols(cols, col, k);
      if constexpr (std::is_same_v<T, float>) tf32::round(cols);
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        multiply_square<Stage>(&acc.strips[strip][col / 2], rows[strip], cols);
      }
    }
  }
}

// One step of floats in three products.
template <class Stage>
ARCWELD_DEVICE void multiply_high_low(const Stage& stage, Acc& acc) {
  constexpr int kMmas = kStepK<float> / kMmaK<float>;
  uint32_t whole[4];
  tf32::HighLow rows[kMmas][Acc::kStrips];
#pragma unroll
  for (int mma = 0; mma < kMmas; ++mma) {
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
      stage.a.read_rows(whole, strip * Acc::kStripRows, mma * kMmaK<float>);
      rows[mma][strip] = tf32::HighLow(whole);
    }
  }
#pragma unroll
  for (int col = 0; col < kTileSize; col += 16) {
    float corrections[Acc::kStrips][8] = {};
    float leading[Acc::kStrips][8] = {};
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      stage.b.read_cols(whole, col, mma * kMmaK<float>);
      const tf32::HighLow cols(whole);
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        multiply_square<Stage>(corrections[strip], rows[mma][strip].low, cols.high);
        multiply_square<Stage>(corrections[strip], rows[mma][strip].high, cols.low);
        multiply_square<Stage>(leading[strip], rows[mma][strip].high, cols.high);
      }
    }
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
      tf32::add_corrections(&acc.strips[strip][col / 2], corrections[strip]);
      tf32::add_leading(&acc.strips[strip][col / 2], leading[strip]);
    }
  }
}

template <class Problem>
ARCWELD_DEVICE void multiply(const Problem& problem, const Tile& tile, Acc& acc) {
  using T = Problem::Element;
  auto& stages = gpu::dynamic_shared<Stage<Problem>[kStages]>();
  const int steps = ceil_div(tile.k_size, kStepK<T>);
  acc.clear();
  [[maybe_unused]] tf32::Totals<Acc> totals;
  // Loads run kStages - 1 steps ahead. The barrier both shows a step's data and frees the stage of the step before.
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    gpu::await_copies<kStages - 2>();
    __syncthreads();
    const int ahead = step + kStages - 1;
    stages[ahead % kStages].load(problem, tile, ahead);
    if (step < 0) continue;
    if constexpr (std::is_same_v<T, float>) {
      totals.before_step(step, acc);
      if (!tf32::is_allowed(problem)) {
        multiply_high_low(stages[step % kStages], acc);
        continue;
      }
    }
    multiply_whole(stages[step % kStages], acc);
  }
  if constexpr (std::is_same_v<T, float>) totals.finish(steps, acc);
}

// How this loop sums a tile. Hopper's loop for floats has its own way, and shares all that follows.
struct WarpMma {
  template <class Problem>
  using Shared = Stage<Problem>[kStages];

  template <class Problem>
  ARCWELD_DEVICE static void sum(const Problem& problem, const Tile& tile, Acc& acc) {
    multiply(problem, tile, acc);
  }
};

// `out` has contiguous rows.
template <class T>
ARCWELD_DEVICE void store(const Matrix<T>& out, const Tile& tile, Acc& acc) {
  const bool in_pairs = has_aligned_rows(out, 2) && tile.col + kTileSize <= out.cols;
#pragma unroll
  for (int r = 0; r < Acc::kOwnRows; ++r) {
    if (tile.row + Acc::row(r) >= out.rows) continue;
    T* row = out.at(tile.row + Acc::row(r), tile.col);
    if (in_pairs) {
#pragma unroll
      for (int c = 0; c < Acc::kOwnCols; c += 2) {
        *reinterpret_cast<gpu::Vector<T, 2>*>(row + Acc::col(c)) = {T{acc.at(r, c)}, T{acc.at(r, c + 1)}};
      }
    } else {
#pragma unroll
      for (int c = 0; c < Acc::kOwnCols; ++c) {
        if (tile.col + Acc::col(c) < out.cols) row[Acc::col(c)] = T{acc.at(r, c)};
      }
    }
  }
}

template <class T>
ARCWELD_DEVICE void store_transposed(const Matrix<T>& out, const Tile& tile, Acc& acc) {
#pragma unroll
  for (int c = 0; c < Acc::kOwnCols; ++c) {
    if (tile.col + Acc::col(c) >= out.rows) continue;
    T* row = out.at(tile.col + Acc::col(c)) + tile.row;
#pragma unroll
    for (int r = 0; r < Acc::kOwnRows; ++r) {
      if (tile.row + Acc::row(r) < out.cols) row[Acc::row(r)] = T{acc.at(r, c)};
    }
  }
}

template <class Mma, class Problem, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    gemm_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Scheduler scheduler,
                const __grid_constant__ Epilogue epilogue) {
  gpu::await_previous_kernel();
  const auto jobs = scheduler.resolve();
  if (gpu::block_index() >= jobs.count()) return;
  typename Epilogue::Carry carry;
  jobs.for_each_tile(gpu::block_index(), [&](const Tile& tile) {
    Acc acc;
    Mma::sum(problem, tile, acc);
    epilogue(tile, acc, carry);
    if constexpr (Epilogue::kStoresTile && Problem::kIsTransposed) {
      store_transposed(of_group(problem.out, tile.group), tile, acc);
    } else if constexpr (Epilogue::kStoresTile) {
      store(of_group(problem.out, tile.group), tile, acc);
    }
  });
}

template <class Mma>
struct Mainloop {
  static constexpr int kTileM = kTileSize;
  static constexpr int kTileN = kTileSize;
  static constexpr int kInterleave = 1;

  // How many run at once, where shared memory allows two on an SM.
  static int workers(Device device) { return 2 * gpu::multiprocessor_count(device); }

  // Each block has one job, so the hardware deals them out.
  template <class Problem, class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const Problem& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    stream.launch(gemm_kernel<Mma, Problem, Scheduler, Epilogue>,
                  {.blocks = scheduler.most_jobs(),
                   .threads = kThreads,
                   .shared_bytes = sizeof(typename Mma::template Shared<Problem>)},
                  problem, scheduler, epilogue);
  }
};

}  // namespace portable

using PortableMainloop = portable::Mainloop<portable::WarpMma>;

}  // namespace arcweld::gemm
