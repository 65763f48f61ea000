// The gated delta rule's arithmetic, shared by every back end.
//
// Every multiply-add is an explicit FMA. That leaves the compiler no choice of rounding, which could differ between
// two kernels that must give the same bits.
#pragma once

#include <cmath>

#include "core/fast_math.h"

namespace arcweld::delta {

ARCWELD_INLINE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// A decay near 1 is applied hundreds of times to the same state, so it can't have the bias of the GPU's exponential.
ARCWELD_INLINE float decay_of(float log_decay) {
  const float x = log_decay;
  const float series = fmaf(x, fmaf(x, fmaf(x, fmaf(x, fmaf(x, 1.0F / 120, 1.0F / 24), 1.0F / 6), 0.5F), 1.0F), 1.0F);
  const float elsewhere = fast_exp(x);
  return fabsf(x) < 0.1F ? series : elsewhere;
}

// What one token does to one head's state: how much of it stays, and how much of the error is corrected.
struct Gates {
  float decay;
  float beta;

  ARCWELD_INLINE static Gates given(float log_decay, float beta) { return {decay_of(log_decay), beta}; }
};

struct Softplus {
  float beta = 1;
  float inverse_beta = 1;
  float threshold = 0;

  ARCWELD_INLINE float operator()(float x) const {
    const float scaled = beta * x;
    const float curved = fmaf(log1pf(fast_exp(-fabsf(scaled))), inverse_beta, fmaxf(x, 0));
    return scaled <= threshold ? curved : x;
  }
};

ARCWELD_INLINE Gates gdn_gates(float a, float b, float a_log, float dt_bias, const Softplus& softplus) {
  return Gates::given(-fast_exp(a_log) * softplus(a + dt_bias), fast_reciprocal(1 + fast_exp(-b)));
}

ARCWELD_INLINE float inverse_norm(float sum_of_squares) {
  constexpr float kEpsilon = 1e-6F;
#ifdef __CUDA_ARCH__
  return rsqrtf(sum_of_squares + kEpsilon);
#else
  return 1 / std::sqrt(sum_of_squares + kEpsilon);
#endif
}

// `recalled` is one element of S^T k, from the state before its decay.
ARCWELD_INLINE float correction(float value, float recalled, const Gates& gates) {
  return gates.beta * fmaf(-gates.decay, recalled, value);
}

ARCWELD_INLINE float updated(float state, float key, float correction, const Gates& gates) {
  return fmaf(state, gates.decay, key * correction);
}

}  // namespace arcweld::delta
