// out += a * b for a few rows, where packing `b` would cost more than the product. Part of multiply_kernel.cpp.
//
// A sum is kChains chains, each of every kChains-th term, which are added to `out` in order. Both layouts of `b` keep
// to that, and so give the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "gemm/cpu/multiply.h"

namespace arcweld::cpu::ARCWELD_ISA {

inline constexpr int kChains = 16;

// Left to itself, the compiler may fuse these in one loop and not in another.
inline float multiply_add(float x, float y, float sum) {
#ifdef __FP_FAST_FMAF
  return std::fma(x, y, sum);
#else
  return x * y + sum;
#endif
}

// `b` has contiguous rows. A vector holds one chain of neighbouring columns.
inline void add_scaled_rows(Matrix<const float> a, Matrix<const float> b, Matrix<float> out) {
  constexpr int kStrip = 256;
  for (int first = 0; first < b.cols; first += kStrip) {
    const int cols = std::min(kStrip, b.cols - first);
    for (int chain = 0; chain < kChains; ++chain) {
      alignas(64) float sums[kFewRows][kStrip];
      for (int row = 0; row < a.rows; ++row) std::fill_n(sums[row], cols, 0.0F);
      for (int k = chain; k < a.cols; k += kChains) {
        const float* values = b.at(k, first);
        for (int row = 0; row < a.rows; ++row) {
          const float factor = *a.at(row, k);
#pragma omp simd
          for (int col = 0; col < cols; ++col) sums[row][col] = multiply_add(factor, values[col], sums[row][col]);
        }
      }
      for (int row = 0; row < a.rows; ++row) {
        float* result = out.at(row, first);
        for (int col = 0; col < cols; ++col) result[col] += sums[row][col];
      }
    }
  }
}

// `line` is a contiguous row of `a`, and `b` has kCols contiguous columns. A vector holds one column's chains.
template <int kCols>
inline void add_dots(const float* line, Matrix<const float> b, float* result) {
  float sums[kCols][kChains] = {};
  const auto add = [&](int k, int count) {
#pragma GCC unroll 8
    for (int col = 0; col < kCols; ++col) {
      const float* values = b.data + col * b.col_stride + k;
#pragma omp simd
      for (int i = 0; i < count; ++i) sums[col][i] = multiply_add(line[k + i], values[i], sums[col][i]);
    }
  };
  const int whole = b.rows / kChains * kChains;
  for (int k = 0; k < whole; k += kChains) add(k, kChains);
  add(whole, b.rows - whole);
  for (int col = 0; col < kCols; ++col) {
    for (const float sum : sums[col]) result[col] += sum;
  }
}

// `b` has contiguous columns. A strip of them stays in the first-level cache from one row to the next.
inline void add_dot_products(Matrix<const float> a, Matrix<const float> b, Matrix<float> out) {
  constexpr int kStrip = 8;
  std::vector<float> copy;
  if (a.col_stride != 1) {
    for (int row = 0; row < a.rows; ++row) {
      for (int k = 0; k < a.cols; ++k) copy.push_back(*a.at(row, k));
    }
    a = {copy.data(), a.rows, a.cols, a.cols};
  }
  int col = 0;
  for (; col + kStrip <= b.cols; col += kStrip) {
    for (int row = 0; row < a.rows; ++row) add_dots<kStrip>(a.at(row), b.col_range(col, kStrip), out.at(row, col));
  }
  for (; col < b.cols; ++col) {
    for (int row = 0; row < a.rows; ++row) add_dots<1>(a.at(row), b.col_range(col, 1), out.at(row, col));
  }
}

}  // namespace arcweld::cpu::ARCWELD_ISA
