// What the dense ops hand to Hopper's kernels. A matrix without data is left out.
#pragma once

#include "core/gating.h"
#include "core/site.h"
#include "gemm/dense_operands.h"
#include "layer/rotary.h"

namespace arcweld::dense {

struct Plain {
  gemm::DenseOperands operands;
  bool is_backward;  // B is then N-major, except in FP8.
  Matrix<void> out;
  Matrix<void> residual{};
  bool is_float32 = false;  // Whether those two are.
};

struct Gate {
  gemm::DenseOperands operands;
  Gating gating;
  Matrix<void> activated;
  Matrix<void> gate_up;
};

struct GateBackward {
  gemm::DenseOperands operands;
  Gating gating;
  Matrix<void> gate_up;
  Matrix<void> grad_gate_up;
  Matrix<void> activated;
};

// Of the queries or the keys.
struct Norm {
  bool is_on = false;
  bool zero_centered = false;
  DType dtype = DType::kFloat32;
  const void* weight = nullptr;
  float eps = 0;
};

inline constexpr int kTransformedParts = 2;

struct Transform {
  std::array<Norm, kTransformedParts> norms;
  rope::Problem rotation;  // Only its sizes and tables are read. Those have the same strides, and none is negative.
  float inverse_head_dim;
};

struct Heads {
  gemm::DenseOperands operands;
  Transform transform;
  std::array<void*, gemm::kMostParts> outs;
  std::array<void*, kTransformedParts> unnormed;
};

struct HeadsBackward {
  struct WeightGradient {
    void* data = nullptr;
    DType dtype = DType::kFloat32;
  };

  DType dtype;
  gemm::Parts parts;
  Transform transform;
  std::array<HeadVectors, gemm::kMostParts> upstream;
  std::array<HeadVectors, kTransformedParts> unnormed;
  Matrix<void> grad_projected;
  std::array<WeightGradient, kTransformedParts> grad_weights;
};

struct Adapters {
  struct Block {
    AnyStrided<2> a;
    AnyStrided<2> b;
    float scale = 0;
    int first_row = 0;
    int rows = 0;
    int first_rank = 0;
    int rank = 0;
  };

  std::array<Block, gemm::kMostParts> blocks;
  DType dtype;
  Matrix<void> a;
  Matrix<void> b;
};

// Each takes its buffers, and launches unless the arena is measuring or there are no rows.
void run_sm90(const Plain& problem, Arena& arena, const Site& site);
void run_sm90(const Gate& problem, Arena& arena, const Site& site);
void run_sm90(const GateBackward& problem, Arena& arena, const Site& site);
void run_sm90(const Heads& problem, Arena& arena, const Site& site);
void run_sm90(const HeadsBackward& problem, Arena& arena, const Site& site);
void run_sm90(const Adapters& problem, const Site& site);

// For an `Arena`.
template <class Problem>
auto pass_of(const Problem& problem, const Site& site) {
  return [problem, site]([[maybe_unused]] Arena& arena) {
    if constexpr (kHasHopper) run_sm90(problem, arena, site);
  };
}

}  // namespace arcweld::dense
