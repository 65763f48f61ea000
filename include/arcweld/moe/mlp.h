// A whole layer of gated experts: dispatch, two grouped products with an activation between them, and combine.
#pragma once

#include <cstddef>
#include <optional>

#include "arcweld/activation.h"
#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/moe/plan.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// Tensors may have any strides. The experts' weights run at full speed if either of their last two is 1.
struct MoeMlpInputs {
  /// [..., H], in bfloat16, float16 or float32.
  TensorView x;
  /// Made without padding, so its number of rows R is its number of slots.
  MoePlan plan;
  /// The router's, [..., k], of any float type.
  TensorView weights;
  /// [E, 2 * F, H], gate half first, of `x`'s type.
  TensorView gate_up;
  /// [E, H, F], of `x`'s type.
  TensorView down;
  Activation kind = Activation::kSilu;
};

/// Both are contiguous, and of `x`'s type.
struct MoeMlpOutputs {
  /// [..., H].
  MutableTensorView out;
  /// [R, 2 * F]: each row's gate and up, which is all that backward needs kept. Leave it out for inference.
  std::optional<MutableTensorView> projected{};
};

/// out[t] = sum over slots i of weights[t, i] * down[e] * (f(gate[e] * x[t]) * (up[e] * x[t])), with e slot i's expert.
ARCWELD_API void moe_mlp(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs, const Context& context);
ARCWELD_API std::size_t moe_mlp_workspace_bytes(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs,
                                                const Context& context);

/// Each has its input's shape and type, and is left out if it isn't wanted. `x` and `weights` are contiguous, and the
/// others have one of their last two strides 1.
struct MoeMlpGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> weights{};
  std::optional<MutableTensorView> gate_up{};
  std::optional<MutableTensorView> down{};
};

ARCWELD_API void moe_mlp_backward(const MoeMlpInputs& inputs, const TensorView& projected, const TensorView& grad_out,
                                  const MoeMlpGradients& gradients, const Context& context);
ARCWELD_API std::size_t moe_mlp_backward_workspace_bytes(const MoeMlpInputs& inputs, const TensorView& projected,
                                                         const TensorView& grad_out, const MoeMlpGradients& gradients,
                                                         const Context& context);

}  // namespace arcweld
