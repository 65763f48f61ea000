// A gated activation as the product of two factors, one of the gate and one of the up.
#pragma once

#include "core/activation.h"

namespace arcweld {

// `GateKind` as kernels take it.
struct Gating {
  Activation kind = Activation::kIdentity;
  bool is_swiglu = false;
  Swiglu swiglu{};
};

// Calls `visit` with a `Swiglu` or an `ActivationTag`.
template <class Visit>
ARCWELD_INLINE void with_gating(const Gating& gating, const Visit& visit) {
  if (gating.is_swiglu) return visit(gating.swiglu);
  with_activation(gating.kind, visit);
}

// The factors and their derivatives. What a kernel doesn't use costs it nothing.
struct GateFactors {
  float opened;
  float opened_slope;
  float up;
  float up_slope;
};

template <Activation kKind>
ARCWELD_INLINE GateFactors gate_factors(ActivationTag<kKind> /*kind*/, float gate, float up) {
  return {activate<kKind>(gate), activation_slope<kKind>(gate), up, 1};
}

// The clamps are comparisons, which keep a NaN.
ARCWELD_INLINE GateFactors gate_factors(const Swiglu& swiglu, float gate, float up) {
  const bool cuts_gate = gate > swiglu.gate_limit;
  const float x = cuts_gate ? swiglu.gate_limit : gate;
  const float sigmoid = activations::sigmoid(swiglu.alpha * x);
  const float opened = x * sigmoid;
  const float slope = fmaf(opened * (1 - sigmoid), swiglu.alpha, sigmoid);
  const bool cuts_opened = opened > swiglu.activation_limit;
  const bool cuts_up = fabsf(up) > swiglu.up_limit;
  return {.opened = cuts_opened ? swiglu.activation_limit : opened,
          .opened_slope = cuts_gate || cuts_opened ? 0.0F : slope,
          .up = (cuts_up ? copysignf(swiglu.up_limit, up) : up) + swiglu.up_offset,
          .up_slope = cuts_up ? 0.0F : 1.0F};
}

template <class Kind>
ARCWELD_INLINE float gated(const Kind& kind, float gate, float up) {
  const GateFactors factors = gate_factors(kind, gate, up);
  return factors.opened * factors.up;
}

inline Gating gating_of(const GateKind& kind) {
  if (const auto* swiglu = std::get_if<Swiglu>(&kind)) return {.is_swiglu = true, .swiglu = *swiglu};
  return {std::get<Activation>(kind)};
}

}  // namespace arcweld
