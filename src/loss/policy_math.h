// The clipped policy-gradient loss of one token, for every back end.
#pragma once

#include <cmath>

#include "core/fast_math.h"

namespace arcweld::policy {

// exp(x) and exp(x) - 1. The C library's would keep the CPU's loops from being vectorised.
ARCWELD_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  constexpr auto kLog2ERest = static_cast<float>(std::numbers::log2e - kLog2E);
  const float power = x * kLog2E;
  const float rounded_away = fmaf(x, kLog2ERest, fmaf(x, kLog2E, -power));
  const float rough = fast_exp2(power);
  return fabsf(power) < 128 ? fmaf(rough, rounded_away * kLn2, rough) : rough;
#endif
}

ARCWELD_INLINE float exponential_less_one(float x) {
#ifdef __CUDA_ARCH__
  return expm1f(x);
#else
  const float tail = 1.0F / 120 + x * (1.0F / 720 + x * (1.0F / 5040 + x * (1.0F / 40320 + x * (1.0F / 362880))));
  const float near_zero = x + x * x * (1.0F / 2 + x * (1.0F / 6 + x * (1.0F / 24 + x * tail)));
  const float elsewhere = exponential(x) - 1;
  return fabsf(x) < kLn2 ? near_zero : elsewhere;
#endif
}

// What a token brings besides its log-prob.
struct Sample {
  float old_logp = 0;
  float advantage = 0;
  float ref_logp = 0;
  float weight = 1;
};

// One of the loss's two terms.
struct Term {
  float value = 0;
  float slope = 0;  // By the log-ratio for the surrogate, and by logp for the penalty.
  bool is_clipped = false;
};

struct Objective {
  float lowest_ratio;
  float highest_ratio;
  float kl_coef;

  // Selects where the formula takes a minimum, so that a clipped ratio may overflow without making a NaN.
  [[nodiscard]] ARCWELD_INLINE Term surrogate(float log_ratio, const Sample& sample) const {
    const float ratio = exponential(log_ratio);
    const float gain = -sample.weight * sample.advantage;
    const bool is_penalised = sample.advantage < 0;
#ifdef __CUDA_ARCH__
    if (is_penalised ? ratio < lowest_ratio : ratio > highest_ratio) {
      return {.value = gain * (is_penalised ? lowest_ratio : highest_ratio), .is_clipped = sample.advantage != 0};
    }
    return {.value = gain * ratio, .slope = gain * ratio};
#else
    // GCC won't vectorise a selection between two comparisons.
    const float bound = is_penalised ? lowest_ratio : highest_ratio;
    const bool is_beyond = (is_penalised ? bound - ratio : ratio - bound) > 0;
    return {gain * (is_beyond ? bound : ratio), is_beyond ? 0 : gain * ratio, (is_beyond ? sample.advantage : 0) != 0};
#endif
  }

  // exp(d) - d - 1, before `kl_coef`. Infinite, not NaN, for a banned target.
  [[nodiscard]] ARCWELD_INLINE static Term divergence(float logp, const Sample& sample) {
    const float d = sample.ref_logp - logp;
    const float growth = exponential_less_one(d);
    return {.value = d == kInfinity ? d : growth - d, .slope = -growth};
  }

  // `base + kl_coef * penalty`. With no coefficient the penalty is left out, even if it is infinite.
  [[nodiscard]] ARCWELD_INLINE float penalised(float base, float penalty) const {
    return kl_coef == 0 ? base : fmaf(kl_coef, penalty, base);
  }

  // d loss / d logp, for a token that has a ratio of its own.
  [[nodiscard]] ARCWELD_INLINE float slope(float logp, const Sample& sample) const {
    return penalised(surrogate(logp - sample.old_logp, sample).slope, divergence(logp, sample).slope);
  }
};

}  // namespace arcweld::policy
