// The head's arithmetic, shared by every back end.
//
// Kernels work on scores. A score is a logit before its last, positive factor: z = factor * score. The factor is
// applied after the row's maximum has been subtracted, so large logits lose nothing to it.
#pragma once

#include <cmath>

#include "core/fast_math.h"

namespace arcweld::head {

struct ScoreMap {
  float cap_slope = 0;        // Under a soft cap, score = tanh(cap_slope * raw). 0 without one: score = raw.
  float log2_factor = 0;      // factor * log2(e).
  float gradient_factor = 0;  // dz / d raw, where the cap is linear.

  [[nodiscard]] ARCWELD_INLINE bool is_capped() const { return cap_slope != 0; }

  // `raw` is hidden . weight + bias. A banned token stays banned.
  [[nodiscard]] ARCWELD_INLINE float cap(float raw) const {
    const float capped = fast_tanh(cap_slope * raw);
    return raw == -kInfinity ? raw : capped;
  }

  // exp(z(score) - z(max)).
  [[nodiscard]] ARCWELD_INLINE float exp_below(float score, float max) const {
    return fast_exp2((score - max) * log2_factor);
  }
};

// The softmax's denominator over some of a row's scores: exp(z(max)) * sum.
struct alignas(8) PartialSum {
  float max = kLowest;  // Finite, so that a run of banned tokens never computes inf - inf.
  float sum = 0;

  // The explicit FMA leaves the compiler no choice of rounding, which could differ from one row to the next.
  ARCWELD_INLINE void merge(const PartialSum& other, const ScoreMap& map) {
    const float raised = other.max > max ? other.max : max;
    sum = fmaf(other.sum, map.exp_below(other.max, raised), sum * map.exp_below(max, raised));
    max = raised;
  }
};

// A whole row's denominator. It stays in two parts: their sum would round the second away when logits are large.
struct Normalizer {
  float max = 0;
  float log2_sum = 0;

  // The sum is 0 only when every token is banned, and then every probability is to be 0.
  ARCWELD_INLINE static Normalizer of(const PartialSum& row) { return {row.max, row.sum == 0 ? 0 : log2f(row.sum)}; }

  [[nodiscard]] ARCWELD_INLINE float log2_probability(float score, const ScoreMap& map) const {
    return (score - max) * map.log2_factor - log2_sum;
  }
  [[nodiscard]] ARCWELD_INLINE float log_probability(float score, const ScoreMap& map) const {
    return log2_probability(score, map) * kLn2;
  }
};

// d logp / d raw for one column, less `gradient_factor`.
template <bool kCapped>
ARCWELD_INLINE float logp_slope(float score, bool is_target, const Normalizer& normalizer, const ScoreMap& map) {
  const float slope = (is_target ? 1.0F : 0.0F) - fast_exp2(normalizer.log2_probability(score, map));
  if constexpr (kCapped) {
    const float cap_slope = 1 - score * score;  // -inf for a banned token.
    return slope * (cap_slope > 0 ? cap_slope : 0.0F);
  } else {
    return slope;
  }
}

}  // namespace arcweld::head
