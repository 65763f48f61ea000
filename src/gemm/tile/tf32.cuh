// Mma of floats on tensor cores, which read only the 11 leading bits of each: TF32.
//
// To keep fp32's accuracy, a float is split into a high and a low part, and
//     a * b = a.high * b.high + (a.low * b.high + a.high * b.low)
// but for about 2^-22 of it. Tensor cores truncate their sums, which biases a long one. So they sum one k-step at a
// time from zero, the leading product apart from the two corrections, and ordinary additions take it from there.
#pragma once

#include "core/long_sum.h"
#include "cuda/thread.cuh"

namespace arcweld::gemm::tf32 {

// Keeps a small float's low part out of the subnormals, where it would have few bits. The largest float's still fits.
inline constexpr float kLowScale = 0x1p10F;

template <class Problem>
ARCWELD_DEVICE bool is_allowed(const Problem& problem) {
  if constexpr (requires { problem.allows_tf32; }) return problem.allows_tf32;
  return false;
}

// Adds half of TF32's last place, so that dropping the other bits rounds to nearest. Unlike `cvt`, it leaves every
// finite float finite, and unlike an integer's addition it leaves every NaN one.
ARCWELD_DEVICE uint32_t round(uint32_t bits) {
  constexpr uint32_t kSignAndExponent = 0xFF800000U;
  return __float_as_uint(__fmaf_rz(__uint_as_float(bits & kSignAndExponent), 0x1p-11F, __uint_as_float(bits)));
}

ARCWELD_DEVICE void round(uint32_t (&values)[4]) {
#pragma unroll
  for (uint32_t& bits : values) bits = round(bits);
}

struct HighLow {
  HighLow() = default;
  ARCWELD_DEVICE explicit HighLow(const uint32_t (&whole)[4]) {
    constexpr uint32_t kTf32Bits = 0xFFFFE000U;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = round(whole[i]) & kTf32Bits;
      low[i] = __float_as_uint((__uint_as_float(whole[i]) - __uint_as_float(high[i])) * kLowScale);
    }
  }

  uint32_t high[4];
  uint32_t low[4];  // Times kLowScale.
};

// An infinity's low part is NaN. Where a correction isn't finite, the leading product alone is the answer.
template <int kCount>
ARCWELD_DEVICE void add_corrections(float* acc, const float (&corrections)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (fabsf(corrections[i]) < kInfinity) acc[i] = fmaf(corrections[i], 1 / kLowScale, acc[i]);
  }
}

template <int kCount>
ARCWELD_DEVICE void add_leading(float* acc, const float (&leading)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) acc[i] += leading[i];
}

// Keeps the chains of a deep sum short. The accumulator fills the registers, so its totals are in local memory.
template <class Acc>
class Totals {
 public:
  ARCWELD_DEVICE void before_step(int step, Acc& acc) {
    if (step == 0 || step % kChainSteps != 0) return;
    acc.transform([&](float sum, int r, int c) {
      float total = step == kChainSteps ? 0.0F : totals_[r][c];
      carry_over(sum, total);
      totals_[r][c] = total;
      return sum;
    });
  }

  ARCWELD_DEVICE void finish(int steps, Acc& acc) const {
    if (steps > kChainSteps) acc.transform([&](float sum, int r, int c) { return sum + totals_[r][c]; });
  }

 private:
  static constexpr int kChainSteps = kLongestChain / 4;  // A k-step adds to each sum at most four times.

  volatile float totals_[Acc::kOwnRows][Acc::kOwnCols];
};

}  // namespace arcweld::gemm::tf32
