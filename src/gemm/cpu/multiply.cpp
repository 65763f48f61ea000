#include "gemm/cpu/multiply.h"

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
  sum_in_runs(a.cols, out, [&](int first, int count) {
    widest_kernel().run(a.col_range(first, count), b.row_range(first, count), out, first == 0 ? write : Write::kAdd);
  });
}

std::string_view instruction_set() { return widest_kernel().instruction_set; }

}  // namespace arcweld::cpu
