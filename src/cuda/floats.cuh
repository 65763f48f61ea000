// The three float types on the device.
#pragma once

#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "arcweld/tensor.h"
#include "cuda/thread.cuh"

namespace arcweld::gpu {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

template <class T>
inline constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

template <class T>
concept Float16Bit = kIsBFloat16<T> || std::is_same_v<T, Float16>;

// Elements in one 16-byte access.
template <class T>
inline constexpr int kVectorSize = 16 / static_cast<int>(sizeof(T));

template <class T, int kSize = kVectorSize<T>>
struct alignas(kSize * sizeof(T)) Vector {
  T values[kSize];
};

// Throws TypeError.
[[noreturn]] void fail_to_dispatch(DType dtype);

// These call `visit` with a value of the type that `dtype` names. Any other dtype is an error.
template <class Visit>
void with_16_bit_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  fail_to_dispatch(dtype);
}

template <class Visit>
void with_float_type(DType dtype, const Visit& visit) {
  return dtype == DType::kFloat32 ? visit(float{}) : with_16_bit_type(dtype, visit);
}

// For small tensors, such as a bias, whose type isn't worth another copy of the kernel.
ARCWELD_DEVICE float load_float(const void* tensor, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(tensor)[index];
  if (dtype == DType::kBFloat16) return static_cast<const BFloat16*>(tensor)[index];
  return static_cast<const Float16*>(tensor)[index];
}

ARCWELD_DEVICE void store_float(void* tensor, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) static_cast<float*>(tensor)[index] = value;
  if (dtype == DType::kBFloat16) static_cast<BFloat16*>(tensor)[index] = value;
  if (dtype == DType::kFloat16) static_cast<Float16*>(tensor)[index] = value;
}

// Rounds two floats to a 16-bit type, with the first in the low half.
template <Float16Bit T>
ARCWELD_DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  if constexpr (kIsBFloat16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

}  // namespace arcweld::gpu
