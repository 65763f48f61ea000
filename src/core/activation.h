// Each activation and its derivative, for every op that applies one. The two are written to share subexpressions, so a
// kernel that needs both pays for the special functions once.
//
// Nothing here computes a small result as 1 minus something: that would lose the negative tail.
#pragma once

#include <numbers>
#include <type_traits>

#include "arcweld/activation.h"
#include "core/fast_math.h"
#include "core/silu.h"

namespace arcweld {

template <Activation kKind>
using ActivationTag = std::integral_constant<Activation, kKind>;

// Calls `visit` with the kind as a constant. Cheap enough for a kernel, around a few elements' arithmetic.
template <class Visit>
ARCWELD_INLINE void with_activation(Activation kind, const Visit& visit) {
  using enum Activation;
  if (kind == kSilu) return visit(ActivationTag<kSilu>{});
  if (kind == kGelu) return visit(ActivationTag<kGelu>{});
  if (kind == kGeluTanh) return visit(ActivationTag<kGeluTanh>{});
  if (kind == kRelu) return visit(ActivationTag<kRelu>{});
  if (kind == kSquaredRelu) return visit(ActivationTag<kSquaredRelu>{});
  if (kind == kSigmoid) return visit(ActivationTag<kSigmoid>{});
  return visit(ActivationTag<kIdentity>{});
}

namespace activations {

// With the exponential and the reciprocal of `silu`.
ARCWELD_INLINE float sigmoid(float x) { return 0.25F * fast_reciprocal(fmaf(fast_exp2(-kLog2E * x), 0.25F, 0.25F)); }

// The derivative is even, so both tails are taken as the negative one.
ARCWELD_INLINE float sigmoid_slope(float x) {
  const float small = sigmoid(-fabsf(x));
  return fmaf(-small, small, small);
}

// exp(-x^2 / 2).
ARCWELD_INLINE float bell(float x) { return fast_exp2((-0.5F * kLog2E * x) * x); }

// The standard normal distribution. Its tail over `bell` is a polynomial in t, fitted to a relative error of 2.1e-7.
ARCWELD_INLINE float normal_cdf(float x) {
  const float t = fast_reciprocal(fmaf(fabsf(x), 0.3125F, 1.0F));
  float series = fmaf(0.0352879174F, t, -0.135628548F);
  series = fmaf(series, t, 0.140044768F);
  series = fmaf(series, t, -0.0042218544F);
  series = fmaf(series, t, 0.105234833F);
  series = fmaf(series, t, 0.109725646F);
  series = fmaf(series, t, 0.124894381F);
  series = fmaf(series, t, 0.124662959F);
  const float tail = series * t * bell(x);
  return x < 0 ? tail : 1 - tail;
}

// (1 + tanh(u)) / 2 is sigmoid(2 * u), and for GELU 2 * u = kLinear * x + kCubic * x^3.
inline constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr float kCubic = 0.044715F * kLinear;

ARCWELD_INLINE float gelu_tanh_gate(float x) { return sigmoid(x * fmaf(x * x, kCubic, kLinear)); }

// Not `fmaxf`, which would turn a NaN into 0.
ARCWELD_INLINE float relu(float x) { return x <= 0 ? 0.0F : x; }

}  // namespace activations

template <Activation kKind>
ARCWELD_INLINE float activate(float x) {
  using enum Activation;
  using namespace activations;
  if constexpr (kKind == kSilu) return silu(x);
  if constexpr (kKind == kGelu) return x * normal_cdf(x);
  if constexpr (kKind == kGeluTanh) return x * gelu_tanh_gate(x);
  if constexpr (kKind == kRelu) return relu(x);
  if constexpr (kKind == kSquaredRelu) return relu(x) * relu(x);
  if constexpr (kKind == kSigmoid) return sigmoid(x);
  return x;
}

template <Activation kKind>
ARCWELD_INLINE float activation_slope(float x) {
  using enum Activation;
  using namespace activations;
  if constexpr (kKind == kSilu) return fmaf(silu(x), 1 - sigmoid(x), sigmoid(x));
  if constexpr (kKind == kGelu) {
    constexpr float kPeakDensity = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    return fmaf(kPeakDensity * x, bell(x), normal_cdf(x));
  }
  if constexpr (kKind == kGeluTanh) {
    const float gate = gelu_tanh_gate(x);
    // Multiplied out from the left, where a saturated gate gives 0 before a power of x can overflow.
    const float scaled = fmaf(-gate, gate, gate) * x;
    return fmaf(scaled * x, 3 * kCubic * x, fmaf(scaled, kLinear, gate));
  }
  if constexpr (kKind == kRelu) return x <= 0 ? 0.0F : 1.0F;
  if constexpr (kKind == kSquaredRelu) return 2 * relu(x);
  if constexpr (kKind == kSigmoid) return sigmoid_slope(x);
  return 1;
}

}  // namespace arcweld
