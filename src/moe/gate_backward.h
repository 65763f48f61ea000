// The step of `moe_mlp`'s backward pass between its products: through the router's weight and the gated activation.
#pragma once

#include "core/activation.h"
#include "core/site.h"
#include "moe/routing.h"

namespace arcweld::moe {

// Matrices are contiguous and of `dtype`, and only the rows of slots are touched. What isn't wanted is null.
struct GateBackward {
  Slots slots;
  Rows weights;
  Activation kind;
  DType dtype;
  int width;

  const void* projected;  // [R, 2 * width].
  const void* upstream;   // [R, width]: the activated rows' gradient, before the router's weight. Null stands for 0.
  void* weighted;         // [R, width]: the activated rows times the router's weight. It may be `upstream`.
  void* grad_projected;   // [R, 2 * width].
  void* grad_weights;     // Of `weights`' shape and type.
};

struct GateTerms {
  float weighted;
  float grad_gate;
  float grad_up;
  float grad_weight;  // To be summed along the row.
};

template <Activation kKind>
ARCWELD_INLINE GateTerms gate_terms(float gate, float up, float upstream, float weight) {
  const float opened = activate<kKind>(gate);
  const float activated = opened * up;
  const float grad_activated = weight * upstream;
  return {.weighted = weight * activated,
          .grad_gate = grad_activated * up * activation_slope<kKind>(gate),
          .grad_up = grad_activated * opened,
          .grad_weight = upstream * activated};
}

void run_cpu(const GateBackward& step, const Context& context);
void run_cuda(const GateBackward& step, const Site& site);

}  // namespace arcweld::moe
