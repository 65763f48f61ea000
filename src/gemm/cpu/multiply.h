// fp32 matrix products on the calling thread. All but those of a few rows are Eigen's.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/long_sum.h"
#include "core/matrix.h"

namespace arcweld::cpu {

enum class Write : std::uint8_t { kOverwrite, kAdd };

// out = a * b, or out += a * b. `out` has contiguous rows; `a` and `b` have contiguous rows or columns.
void multiply(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, Write write = Write::kOverwrite);

inline constexpr int kFewRows = 16;

// The order of a sum depends on the kernel: there is one for few rows, and Eigen has its own for the rows that don't
// fill a panel. This many rows, in place of `rows`, are all summed in one way, whatever `rows` is.
inline int rows_in_whole_panels(int rows) { return round_up(std::max(rows, kFewRows + 1), 8); }

// Every kernel cuts a product this deep into several chains.
inline constexpr int kRunK = 4096;

// Calls `add(first, count)` to add each run of a product's K to `sums`, and ends the chains between runs.
template <class Add>
void sum_in_runs(int k, Matrix<float> sums, const Add& add) {
  if (k <= kRunK) return add(0, k);
  std::vector<float> totals(int64_t{sums.rows} * sums.cols);
  const auto for_each_sum = [&](const auto& visit) {
    for (int row = 0; row < sums.rows; ++row) {
      for (int col = 0; col < sums.cols; ++col) visit(sums.at(row)[col], totals[int64_t{row} * sums.cols + col]);
    }
  };
  for (int first = 0; first < k; first += kRunK) {
    if (first > 0) for_each_sum([](float& sum, float& total) { carry_over(sum, total); });
    add(first, std::min(kRunK, k - first));
  }
  for_each_sum([](float& sum, float total) { sum += total; });
}

// The instruction set that `multiply` uses on this machine.
std::string_view instruction_set();

// Eigen fixes its instruction set at compile time, so multiply_kernel.cpp is compiled once for each of these.
namespace baseline {
decltype(cpu::multiply) multiply;
}
namespace avx2 {
decltype(cpu::multiply) multiply;
}
namespace avx512 {
decltype(cpu::multiply) multiply;
}

}  // namespace arcweld::cpu
