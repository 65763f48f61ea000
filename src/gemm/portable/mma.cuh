// Sums one tile by mma.sync, from a ring of stages that all threads fill by cp.async.
#pragma once

#include "gemm/portable/shared_tile.cuh"
#include "gemm/stage_count.h"
#include "gemm/tile/tf32.cuh"

namespace arcweld::gemm::portable {

inline constexpr int kBlocksPerSm = 2;
inline constexpr int kStageBytes = 2 * kTileSize * kStepBytes;
inline constexpr int kStages = kStagesThatFit<bytes_left(kA100SmBytes, kBlocksPerSm, 0), kStageBytes>;

template <class Problem>
struct Stage {
  using T = Problem::Element;
  using A = SharedTile<T, Problem::kMajorA>;
  using B = SharedTile<T, Problem::kMajorB>;
  static_assert(int{sizeof(A) + sizeof(B)} == kStageBytes);

  // Starts one group of copies, which is empty after the tile's last k-step.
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

// One k-step in one product: of 16-bit operands, or of floats rounded to TF32.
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

// One k-step of floats in three products.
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

struct WarpMma {
  template <class Problem>
  using Shared = Stage<Problem>[kStages];

  template <class Problem>
  ARCWELD_DEVICE static void sum(const Problem& problem, const Tile& tile, Acc& acc) {
    multiply(problem, tile, acc);
  }
};

}  // namespace arcweld::gemm::portable
