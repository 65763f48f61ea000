// Elementary functions, accurate to a few units of fp32's last place. Free of branches, so that CPU loops vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <numbers>

#include "core/common.h"

namespace arcweld {

inline constexpr float kLn2 = std::numbers::ln2_v<float>;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// 2^x. Exactly 1 at 0, and 0 where the result would be subnormal.
ARCWELD_INLINE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, from where it is added to the exponent.
  constexpr float kRounder = 0x1.8p23F;
  const float rounded = x + kRounder;
  const float y = x - (rounded - kRounder);
  // 2^y, fitted to a relative error of 2e-9.
  const float tail = 0.0555033247F + y * (0.00961843736F + y * (0.00133988744F + y * 0.000153533619F));
  // NOLINTNEXTLINE(modernize-use-std-numbers): fitted, so not quite ln 2.
  const float series = 1 + y * (0.693147203F + y * (0.240226479F + y * tail));
  const uint32_t bits = std::bit_cast<uint32_t>(series) + (std::bit_cast<uint32_t>(rounded) << 23U);
  const float unless_small = x < 128 ? std::bit_cast<float>(bits) : x + kInfinity;  // The sum keeps a NaN.
  return x < -126 ? 0.0F : unless_small;
#endif
}

// log2(x), within 2^-22 of it near 1. -inf at 0, and NaN below.
ARCWELD_INLINE float fast_log2(float x) {
#ifdef __CUDA_ARCH__
  return __log2f(x);
#else
  // x = m * 2^exponent with m in [1/sqrt(2), sqrt(2)), and log m = 2 * atanh(s).
  constexpr std::int32_t kRootHalf = 0x3F3504F3;
  const bool is_subnormal = x < std::numeric_limits<float>::min();
  const std::int32_t bits = std::bit_cast<std::int32_t>(is_subnormal ? x * 0x1p23F : x) & 0x7FFFFFFF;
  const std::int32_t exponent = (bits - kRootHalf) >> 23;
  const auto m = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float s = (m - 1) / (m + 1);
  const float square = s * s;
  const float series = 1 + square * (1.0F / 3 + square * (1.0F / 5 + square * (1.0F / 7 + square * (1.0F / 9))));
  const float result = static_cast<float>(exponent - (is_subnormal ? 23 : 0)) + 2 * kLog2E * s * series;
  const float if_positive = x < kInfinity ? result : x;
  const float otherwise = x == 0 ? -kInfinity : kNaN;
  return x > 0 ? if_positive : otherwise;
#endif
}

ARCWELD_INLINE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1 / x;
#endif
}

// Not the GPU's tanh instruction: that has 11 good bits, and a soft cap multiplies its error by 30.
ARCWELD_INLINE float fast_tanh(float x) {
  const float square = x * x;
  const float tail = -1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835)));
  const float near_zero = x + x * square * tail;
  // From the magnitude, so that a small term is subtracted. A soft cap's derivative needs the last bit near -1 too.
  const float elsewhere = copysignf(1 - 2 * fast_reciprocal(fast_exp2(2 * kLog2E * fabsf(x)) + 1), x);
  return square < 0.09F ? near_zero : elsewhere;
}

}  // namespace arcweld
