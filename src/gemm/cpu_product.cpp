#include "gemm/cpu_product.h"

#include <algorithm>

namespace arcweld::cpu {
namespace {

struct Kernel {
  std::string_view instruction_set;
  decltype(&multiply) run;
};

Kernel widest_kernel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return {"avx512", avx512::multiply};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return {"avx2", avx2::multiply};
#endif
  return {"baseline", baseline::multiply};
}

}  // namespace

void multiply(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, Write write) {
  // For a few rows, packing `b` costs more than the product. So each row is multiplied by itself, which packs nothing,
  // by a strip of `b` that stays in the first-level cache for the next.
  constexpr int kFewRows = 16;
  constexpr int kStripCols = 8;
  const auto run = widest_kernel().run;
  if (a.rows > kFewRows || a.col_stride != 1 || b.col_stride == 1) return run(a, b, out, write);
  for (int col = 0; col < b.cols; col += kStripCols) {
    const int cols = std::min(kStripCols, b.cols - col);
    for (int row = 0; row < a.rows; ++row) {
      run(a.row_range(row, 1), b.col_range(col, cols), out.row_range(row, 1).col_range(col, cols), write);
    }
  }
}

std::string_view instruction_set() { return widest_kernel().instruction_set; }

}  // namespace arcweld::cpu
