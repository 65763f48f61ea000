// What the FP8 ops hand to Hopper's kernels. Whatever has no data is left out.
#pragma once

#include <vector>

#include "core/matrix.h"
#include "core/site.h"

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

void run_sm90(const QuantizeRows& problem, const Site& site);
void run_sm90(const Transpose& problem, const Site& site);
void run_sm90(const QuantizeColumns& problem, Arena& arena, const Site& site);

}  // namespace arcweld::dense
