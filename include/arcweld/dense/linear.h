// Dense layers, plain and gated.
//
// Tensors are bfloat16 or float16, all alike. Their rows are contiguous, start on 16 bytes, and are a multiple of 8
// long. Only M may be 0. A sum is fp32, takes its bias, and is rounded before anything else is done with it. A row's
// forward results have the same bits in any batch.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "arcweld/activation.h"
#include "arcweld/context.h"
#include "arcweld/dense/fp8.h"
#include "arcweld/dense/lora.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct DenseLayer {
  TensorView weight;                 ///< [N_i, K].
  std::optional<TensorView> bias{};  ///< [N_i].
};

/// x * weight^T + bias for one to three layers, whose results lie side by side in N columns.
struct DenseInputs {
  TensorView x;  ///< [M, K].
  std::vector<DenseLayer> layers;
  std::optional<LoraTerm> lora{};
  /// With it, `x` and the weights are in FP8.
  std::optional<Fp8Scales> fp8{};
};

/// The gradient of those results, and what turns it into the gradient of x.
struct DenseUpstream {
  TensorView grad_out;  ///< [M, N].
  std::vector<TensorView> weights;
  std::optional<LoraTerm> lora{};
  /// With it, `grad_out` is in FP8, and so is the one weight [K, N], which is the transpose of all the layers'.
  /// `lora.right` is transposed too.
  std::optional<Fp8Scales> fp8{};
};

/// `out` is [M, N], and gets `residual` added. Those two may both be float32.
ARCWELD_API void linear(const DenseInputs& inputs, const std::optional<TensorView>& residual,
                        const MutableTensorView& out, const Context& context);
ARCWELD_API std::size_t linear_workspace_bytes(const DenseInputs& inputs, const std::optional<TensorView>& residual,
                                               const MutableTensorView& out, const Context& context);

/// `grad_x` is [M, K]. All the layers' shares of it are one sum.
ARCWELD_API void linear_backward(const DenseUpstream& upstream, const MutableTensorView& grad_x,
                                 const Context& context);
ARCWELD_API std::size_t linear_backward_workspace_bytes(const DenseUpstream& upstream, const MutableTensorView& grad_x,
                                                        const Context& context);

struct GatedLinearOutputs {
  MutableTensorView activated;                 ///< [M, F].
  std::optional<MutableTensorView> gate_up{};  ///< [M, 2 * F], for backward.
};

/// f(gate) * up, from two layers of F rows each: the gate's, and the up's.
ARCWELD_API void gated_linear(const DenseInputs& inputs, const GateKind& kind, const GatedLinearOutputs& outputs,
                              const Context& context);
ARCWELD_API std::size_t gated_linear_workspace_bytes(const DenseInputs& inputs, const GateKind& kind,
                                                     const GatedLinearOutputs& outputs, const Context& context);

struct GatedLinearGradients {
  MutableTensorView gate_up;                     ///< [M, 2 * F]. It may be exactly forward's `gate_up`.
  std::optional<MutableTensorView> activated{};  ///< [M, F]: not a gradient, but forward's result again.
};

/// Back through the layer that took `activated`, whose `upstream` it is, and through the activation.
ARCWELD_API void gated_linear_backward(const DenseUpstream& upstream, const TensorView& gate_up, const GateKind& kind,
                                       const GatedLinearGradients& gradients, const Context& context);
ARCWELD_API std::size_t gated_linear_backward_workspace_bytes(const DenseUpstream& upstream, const TensorView& gate_up,
                                                              const GateKind& kind,
                                                              const GatedLinearGradients& gradients,
                                                              const Context& context);

}  // namespace arcweld
