// The step of `moe_mlp`'s backward pass between its products: through the router's weight and the gated activation.
#pragma once

#include "core/gating.h"
#include "core/matrix.h"
#include "core/site.h"
#include "moe/routing.h"

namespace arcweld::moe {

inline constexpr int kFeaturesPerTerm = 128;

// Matrices are contiguous and of `dtype`, and only the rows of slots are touched. What isn't wanted is null.
struct GateBackward {
  Slots slots;
  Rows weights;
  Gating gating;
  bool interleaved;
  DType dtype;
  int width;

  const void* projected;  // [R, 2 * width].
  const void* upstream;   // [R, width]: the activated rows' gradient, before the router's weight. Null stands for 0.
  void* weighted;         // [R, width]: the activated rows times the router's weight. It may be `upstream`.
  void* grad_projected;   // [R, 2 * width].
  void* grad_weights;     // Of `weights`' shape and type.
  float* row_weights;     // [R]: the router's weight of each row. The step writes it, and its epilogue reads it.

  // For each row, the terms of `grad_weights`, one for every `kFeaturesPerTerm`. As an epilogue, the step leaves them
  // here. Given them, its own kernel only adds them up.
  Matrix<float> weight_terms;

  // The down projection's bias adds its product with the row's gradient to `grad_weights`.
  Matrix<const void> down_bias;  // [E, H], with any strides.
  DType down_bias_dtype;
  const void* grad_out;  // [R, H].
};

struct GateTerms {
  float weighted;
  float grad_gate;
  float grad_up;
  float grad_weight;  // To be summed along the row.
};

// `kind` is from `with_gating`.
template <class Kind>
ARCWELD_INLINE GateTerms gate_terms(const Kind& kind, float gate, float up, float upstream, float weight) {
  const GateFactors factors = gate_factors(kind, gate, up);
  const float activated = factors.opened * factors.up;
  const float grad_activated = weight * upstream;
  return {.weighted = weight * activated,
          .grad_gate = grad_activated * factors.up * factors.opened_slope,
          .grad_up = grad_activated * factors.opened * factors.up_slope,
          .grad_weight = upstream * activated};
}

void run_cpu(const GateBackward& step, const Context& context);
void run_cuda(const GateBackward& step, const Site& site);

}  // namespace arcweld::moe
