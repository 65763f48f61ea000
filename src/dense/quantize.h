// What the FP8 ops hand to Hopper's kernels. Whatever has no data is left out.
#pragma once

#include <vector>

#include "core/matrix.h"
#include "core/site.h"
#include "dense/problems.h"

namespace arcweld::dense {

struct Quantized {
  Matrix<std::uint8_t> values{};
  float* scales = nullptr;
};

struct Source {
  Matrix<const void> matrix;
  DType dtype;
};

struct QuantizeRows {
  Source x;
  Quantized out;
};

struct QuantizeNormed {
  Source x;
  Norm norm;
  DType dtype;  // Of `normed`, whether or not it has data.
  Matrix<void> normed;
  Quantized out;
};

struct Transpose {
  Source x;
  const float* scales;
  Matrix<std::uint8_t> out;
};

struct QuantizeColumns {
  std::vector<Source> blocks;
  int rows;
  const float* factors;
  Quantized transposed;
  Quantized upright;
};

struct QuantizeGate {
  Gating gating;
  Source grad_activated;
  Matrix<const void> gate_up;
  const float* factors;
  const float* activated_scales;
  Quantized transposed;
  Quantized upright;
  Matrix<std::uint8_t> activated;
};

void run_sm90(const QuantizeRows& problem, const Site& site);
void run_sm90(const QuantizeNormed& problem, const Site& site);
void run_sm90(const Transpose& problem, const Site& site);
void run_sm90(const QuantizeColumns& problem, Arena& arena, const Site& site);
void run_sm90(const QuantizeGate& problem, Arena& arena, const Site& site);

}  // namespace arcweld::dense
