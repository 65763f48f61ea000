// What one token adds to the Jensen-Shannon divergence beta * KL(q, m) + (1 - beta) * KL(p, m), for a student p, a
// teacher q and their mixture m = (1 - beta) * p + beta * q.
//
// A token's two terms are added before any others. Together they are of second order in p - q and not negative, so the
// sum over a row cancels nothing, and an error in either normalizer is squared.
#pragma once

#include "core/fast_math.h"

namespace arcweld::softmax {

// It is stated from the side with the greater share, which keeps a beta near 0 or 1 accurate.
struct Mixture {
  struct Token {
    float divergence;      // In bits.
    float student_excess;  // log2(p / m). d divergence / d p is (1 - beta) times this.
    float student;         // p.
  };

  float lesser_share = 0.5F;
  bool student_is_lesser = false;

  static Mixture of(double beta) { return {static_cast<float>(beta > 0.5 ? 1 - beta : beta), beta > 0.5}; }

  [[nodiscard]] ARCWELD_INLINE float student_share() const {
    return student_is_lesser ? lesser_share : 1 - lesser_share;
  }

  // Either logarithm may be -inf. Equal ones give exactly 0.
  [[nodiscard]] ARCWELD_INLINE Token at(float log2_p, float log2_q) const {
    const float log2_lesser = student_is_lesser ? log2_p : log2_q;
    const float log2_greater = student_is_lesser ? log2_q : log2_p;
    const float gap = bounded(log2_lesser - log2_greater);
    const float growth = fast_exp2(gap) - 1;
    const float rise = lesser_share * growth;  // m over the greater side's probability, less 1.
    const float log2_rise = log2_of_one_plus(rise);
    const float lesser = fast_exp2(log2_lesser);
    const float greater = fast_exp2(log2_greater);
    const float greater_part = (1 - lesser_share) * greater;
    const float far = fmaf(lesser_share * lesser, gap - log2_rise, -greater_part * log2_rise);

    // The first order of that cancels, so near 0 its Taylor series in `growth` stands in.
    const float both = growth + rise;
    const float series = fmaf(fmaf(both, both, -growth * rise), kLog2E / 12, fmaf(both, -kLog2E / 6, kLog2E / 2));
    const float near = greater_part * rise * growth * series;
    return {fabsf(growth) < kSeriesReach ? near : far, (student_is_lesser ? gap : 0.0F) - log2_rise,
            student_is_lesser ? lesser : greater};
  }

 private:
  static constexpr float kSeriesReach = 1.0F / 16;

  // Beyond this, one side is nothing beside the other. A NaN, as from a token that both ban, becomes a bound.
  ARCWELD_INLINE static float bounded(float gap) {
    constexpr float kWidest = 64;
#ifdef __CUDA_ARCH__
    return fminf(fmaxf(gap, -kWidest), kWidest);
#else
    const float raised = gap > -kWidest ? gap : -kWidest;
    return raised < kWidest ? raised : kWidest;
#endif
  }

  ARCWELD_INLINE static float log2_of_one_plus(float x) {
    const float tail = fmaf(x, fmaf(x, kLog2E / 5, -kLog2E / 4), kLog2E / 3);
    const float near = x * fmaf(x, fmaf(x, tail, -kLog2E / 2), kLog2E);
    const float far = fast_log2(1 + x);
    return fabsf(x) < kSeriesReach ? near : far;
  }
};

}  // namespace arcweld::softmax
