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
  float slope = 0;  // By the log-ratio for PPO's surrogate, and otherwise by logp.
  bool is_clipped = false;
};

struct Objective {
  float lowest_ratio;
  float highest_ratio;
  float dual_ratio;  // The highest where the advantage is negative.
  float kl_coef;
  bool is_cispo;

  // Selects where the formula takes a minimum, so that a clipped ratio may overflow without making a NaN. GCC won't
  // vectorise a selection between two comparisons, so every selection here is between numbers.
  [[nodiscard]] ARCWELD_INLINE Term surrogate(float log_ratio, float logp, const Sample& sample) const {
    const float ratio = exponential(log_ratio);
    const float gain = -sample.weight * sample.advantage;
    const float lowest_if_rewarded = is_cispo ? lowest_ratio : 0;
    const float lowest = sample.advantage < 0 ? lowest_ratio : lowest_if_rewarded;
    const float highest = sample.advantage < 0 ? dual_ratio : highest_ratio;
    const float raised = ratio < lowest ? lowest : ratio;
    const float held = ratio > highest ? highest : raised;
    const float above = ratio > highest ? 1 : 0;
    const float beyond = ratio < lowest ? 1 : above;
    const float at_stake = is_cispo ? 1 : sample.advantage;
    const float slope = gain * held;
    const float of_logp = slope == 0 ? 0 : slope * logp;
    const float unless_clipped = beyond != 0 ? 0 : slope;
    return {.value = is_cispo ? of_logp : slope,
            .slope = is_cispo ? slope : unless_clipped,
            .is_clipped = (beyond != 0 ? at_stake : 0) != 0};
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
};

}  // namespace arcweld::policy
