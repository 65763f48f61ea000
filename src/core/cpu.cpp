#include "core/cpu.h"

#include <algorithm>
#include <bit>
#include <exception>

#include <Eigen/Core>
#include <omp.h>

namespace arcweld::cpu {
namespace {

// Eigen's conversions of float16 branch, so loops over them stay scalar. These select, and give the same bits.
class Half {
 public:
  Half() = default;

  ARCWELD_INLINE explicit Half(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
    // Adding 0.5 rounds to the spacing of subnormals, and leaves their bits at the bottom.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
    const uint32_t normal = (magnitude - kRebias + 0xFFFU + (magnitude >> kShift & 1U)) >> kShift;
    const uint32_t number = magnitude < kRebias + (kLeastNormal << kShift) ? subnormal : std::min(normal, kInfinite);
    const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16U & kSign;
    bits_ = static_cast<std::uint16_t>(sign | (magnitude > 0x7F800000U ? 0x7E00U : number));
  }

  ARCWELD_INLINE explicit operator float() const {
    const uint32_t magnitude = bits_ & ~kSign;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const uint32_t normal = (magnitude << kShift) + (magnitude < kInfinite ? kRebias : 2 * kRebias);
    return std::bit_cast<float>((bits_ & kSign) << 16U | (magnitude < kLeastNormal ? subnormal : normal));
  }

 private:
  static constexpr uint32_t kShift = 23 - 10;
  static constexpr uint32_t kRebias = (127U - 15U) << 23U;
  static constexpr uint32_t kLeastNormal = 0x400;
  static constexpr uint32_t kInfinite = 0x7C00;
  static constexpr uint32_t kSign = 0x8000;

  std::uint16_t bits_ = 0;
};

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
