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
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, where we want it with the exponent's bias.
  constexpr float kRounder = 12582912.0F + 127.0F;
  const float above = x < -127.0F ? -127.0F : x;
  const float clamped = above > 128.0F ? 128.0F : above;
  const float rounded = clamped + kRounder;
  const float y = (clamped - (rounded - kRounder)) * kLn2;
  const float series =
      1 + y * (1 + y * (1.0F / 2 + y * (1.0F / 6 + y * (1.0F / 24 + y * (1.0F / 120 + y * (1.0F / 720 + y / 5040))))));
  // From 127.5 on the power of two would overflow before the result does, so one doubling goes to the series.
  const bool is_high = x > 127.0F;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) - (is_high ? 1 : 0)) << 23U);
  return x < -126.0F ? 0.0F : (is_high ? 2 * series : series) * power;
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
  const float elsewhere = 1 - 2 * fast_reciprocal(fast_exp2(2 * kLog2E * x) + 1);
  return square < 0.09F ? near_zero : elsewhere;
}

}  // namespace arcweld
