// What only the Python binding needs of the activations. It may change in any release.
#pragma once

#include "arcweld/layer/pointwise.h"

namespace arcweld::detail {

/// `gated_activation_backward`, which also writes forward's result to `out`, so that nobody has to keep it.
ARCWELD_API void gated_activation_both_ways(const TensorView& gate, const TensorView& up, const GateKind& kind,
                                            const TensorView& grad_out, const MutableTensorView& grad_gate,
                                            const MutableTensorView& grad_up, const MutableTensorView& out,
                                            const Context& context);

}  // namespace arcweld::detail
