#include "core/cpu.h"

#include <algorithm>
#include <exception>

#include <Eigen/Core>
#include <omp.h>

#include "core/half.h"

namespace arcweld::cpu {
namespace {

template <class Visit>
void with_float_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(Eigen::bfloat16{});
  if (dtype == DType::kFloat16) return visit(Half{});
  return visit(float{});
}

template <class From, class To>
ARCWELD_INLINE void convert(const void* from, int64_t count, void* to) {
  for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = static_cast<To>(static_cast<const From*>(from)[i]);
}

ARCWELD_VECTORIZED void widen(const void* values, DType dtype, int64_t count, float* out) {
  if (dtype == DType::kBFloat16) return convert<Eigen::bfloat16, float>(values, count, out);
  if (dtype == DType::kFloat16) return convert<Half, float>(values, count, out);
  convert<float, float>(values, count, out);
}

ARCWELD_VECTORIZED void narrow(const float* values, int64_t count, void* out, DType dtype) {
  if (dtype == DType::kBFloat16) return convert<float, Eigen::bfloat16>(values, count, out);
  if (dtype == DType::kFloat16) return convert<float, Half>(values, count, out);
  convert<float, float>(values, count, out);
}

}  // namespace

int thread_count(const Context& context) { return context.threads > 0 ? context.threads : omp_get_max_threads(); }

void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task) {
  // An exception that left an OpenMP region would end the process.
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (count > 1)
  for (int64_t index = 0; index < count; ++index) {
    try {
      task(index, omp_get_thread_num());
    } catch (...) {
#pragma omp critical(arcweld_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void load_row(const Rows& rows, int64_t index, float* out) {
  with_float_type(rows.dtype, [&]<class T>(T) {
    const T* row = rows.row<T>(index);
    if (rows.column_stride == 1) return widen(row, rows.dtype, rows.width, out);
    for (int64_t i = 0; i < rows.width; ++i) out[i] = static_cast<float>(row[i * rows.column_stride]);
  });
}

void store_floats(const float* values, int64_t count, void* tensor, DType dtype, int64_t first) {
  narrow(values, count, static_cast<std::byte*>(tensor) + first * size_of(dtype), dtype);
}

}  // namespace arcweld::cpu
