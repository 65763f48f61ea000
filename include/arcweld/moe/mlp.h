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
  /// [E, 2 * F, H], of `x`'s type.
  TensorView gate_up;
  /// [E, H, F], of `x`'s type.
  TensorView down;
  GateKind kind = Activation::kSilu;
  /// Whether the 2 * F features are gate, up, gate, up, and so on. Otherwise the gate is the first half.
  bool interleaved = false;
  /// [E, 2 * F], in the order of `gate_up`, of any float type.
  std::optional<TensorView> gate_up_bias{};
  /// [E, H], of any float type.
  std::optional<TensorView> down_bias{};
};

/// Both are contiguous, and of `x`'s type.
struct MoeMlpOutputs {
  /// [..., H].
  MutableTensorView out;
  /// [R, 2 * F]: each row's gate and up, unclamped, which is all that backward needs kept. Leave it out for inference.
  std::optional<MutableTensorView> projected{};
};

/// out[t] = sum over slots i of weights[t, i] * down[e] * (f(gate[e] * x[t]) * (up[e] * x[t])), with e slot i's expert.
/// Each of the three products adds its bias.
ARCWELD_API void moe_mlp(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs, const Context& context);
ARCWELD_API std::size_t moe_mlp_workspace_bytes(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs,
                                                const Context& context);

/// Each has its input's shape and type, and is left out if it isn't wanted. `gate_up` and `down` have one of their
/// last two strides 1, and the others are contiguous.
struct MoeMlpGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> weights{};
  std::optional<MutableTensorView> gate_up{};
  std::optional<MutableTensorView> down{};
  std::optional<MutableTensorView> gate_up_bias{};
  std::optional<MutableTensorView> down_bias{};
};

ARCWELD_API void moe_mlp_backward(const MoeMlpInputs& inputs, const TensorView& projected, const TensorView& grad_out,
                                  const MoeMlpGradients& gradients, const Context& context);
ARCWELD_API std::size_t moe_mlp_backward_workspace_bytes(const MoeMlpInputs& inputs, const TensorView& projected,
                                                         const TensorView& grad_out, const MoeMlpGradients& gradients,
                                                         const Context& context);

}  // namespace arcweld
