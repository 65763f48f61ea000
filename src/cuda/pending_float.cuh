// A load of a float whose type is known only at run time.
#pragma once

#include "cuda/floats.cuh"

namespace arcweld::gpu {

// `load_float` branches, and waits for each load before it starts the next. Several of these are in flight at once.
class PendingFloat {
 public:
  PendingFloat() = default;

  // It is 0 unless it `exists`.
  ARCWELD_DEVICE PendingFloat(const void* address, DType dtype, bool exists) : dtype_(dtype) {
    const bool is_wide = dtype == DType::kFloat32;
    if (exists && is_wide) asm volatile("ld.global.u32 %0, [%1];" : "=r"(wide_) : "l"(address) : "memory");
    if (exists && !is_wide) asm volatile("ld.global.u16 %0, [%1];" : "=r"(narrow_) : "l"(address) : "memory");
  }

  [[nodiscard]] ARCWELD_DEVICE float get() const {
    const float half = __half2float(__ushort_as_half(static_cast<std::uint16_t>(narrow_)));
    return dtype_ == DType::kFloat16 ? half : __uint_as_float(wide_ | narrow_ << 16U);
  }

 private:
  DType dtype_ = DType::kFloat32;
  // Two loads into one register would wait for each other.
  uint32_t wide_ = 0;
  uint32_t narrow_ = 0;
};

}  // namespace arcweld::gpu
