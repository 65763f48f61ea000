// The clipped policy-gradient loss of one token, for every back end.
#pragma once

#include <cmath>

#include "core/common.h"

namespace arcweld::policy {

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
    const float ratio = expf(log_ratio);
    const float gain = -sample.weight * sample.advantage;
    const bool is_penalised = sample.advantage < 0;
    if (is_penalised ? ratio < lowest_ratio : ratio > highest_ratio) {
      return {.value = gain * (is_penalised ? lowest_ratio : highest_ratio), .is_clipped = sample.advantage != 0};
    }
    return {.value = gain * ratio, .slope = gain * ratio};
  }

  // exp(d) - d - 1, before `kl_coef`. Infinite, not NaN, for a banned target.
  [[nodiscard]] ARCWELD_INLINE static Term divergence(float logp, const Sample& sample) {
    const float d = sample.ref_logp - logp;
    const float growth = expm1f(d);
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
