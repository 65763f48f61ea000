// Ops on each element by itself: activations, copy, fill and add.
//
// Tensors are bfloat16, float16 or float32, with any strides. Arithmetic is fp32, rounded once. An output must not
// overlap itself. It may be exactly one of the inputs, but must not overlap any in another way. No op needs a
// workspace.
#pragma once

#include <optional>

#include "arcweld/activation.h"
#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// out = f(x). Both have one shape and type.
ARCWELD_API void activation(const TensorView& x, Activation kind, const MutableTensorView& out, const Context& context);

/// grad_x = grad_out * f'(x). All have one shape and type.
ARCWELD_API void activation_backward(const TensorView& x, Activation kind, const TensorView& grad_out,
                                     const MutableTensorView& grad_x, const Context& context);

/// out = f(gate) * up, all of one shape and type. Without `up`, `gate` is [..., 2 * F], gate half first, and `out` is
/// [..., F]. So a tensor in which gate and up alternate is passed as [..., F, 2].
ARCWELD_API void gated_activation(const TensorView& gate, const std::optional<TensorView>& up, const GateKind& kind,
                                  const MutableTensorView& out, const Context& context);

/// Each is shaped like its input, and is left out if it isn't wanted. A merged `gate` gets both halves' gradients.
struct GatedActivationGradients {
  std::optional<MutableTensorView> gate{};
  std::optional<MutableTensorView> up{};
};

ARCWELD_API void gated_activation_backward(const TensorView& gate, const std::optional<TensorView>& up,
                                           const GateKind& kind, const TensorView& grad_out,
                                           const GatedActivationGradients& gradients, const Context& context);

/// out = x, of the same shape and any type. A NaN stays one, but may lose its sign and payload.
ARCWELD_API void copy(const TensorView& x, const MutableTensorView& out, const Context& context);

/// out = value. One beyond the type's range becomes an infinity.
ARCWELD_API void fill(float value, const MutableTensorView& out, const Context& context);

/// out = a + b. All have one shape, and each any type.
ARCWELD_API void add(const TensorView& a, const TensorView& b, const MutableTensorView& out, const Context& context);

}  // namespace arcweld
