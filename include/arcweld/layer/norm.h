// RMSNorm and LayerNorm over the last dimension:
//
//   rms_norm      out = x / sqrt(mean(x^2) + eps) * weight
//   layer_norm    out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
//
// Every tensor is bfloat16, float16 or float32, each in a dtype of its own. Inputs may have any strides, and outputs
// are contiguous. Arithmetic is fp32, rounded once. A row's results have the same bits at any address and in any batch.
// Backward needs nothing from forward but its inputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

inline constexpr std::int64_t kMaxNormWidth = std::int64_t{1} << 30;

struct NormProblem {
  TensorView x;                        ///< [..., width].
  std::optional<TensorView> weight{};  ///< [width]. Without it, nothing is scaled.
  double eps = 1e-6;                   ///< At least 0.
  bool zero_centered = false;          ///< Scales by 1 + weight.
};

/// The gradients that are wanted. Each has the shape of its input.
struct RmsNormGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> weight{};
  /// For `add_rms_norm`. It gets the same values as `x`, so it is only of use in another dtype.
  std::optional<MutableTensorView> residual{};
};

/// The gradients that are wanted. Each has the shape of its input.
struct GatedRmsNormGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> weight{};
  std::optional<MutableTensorView> gate{};
};

/// The gradients that are wanted. Each has the shape of its input.
struct LayerNormGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> weight{};
  std::optional<MutableTensorView> bias{};
};

/// `out` has the shape of `x`.
ARCWELD_API void rms_norm(const NormProblem& problem, const MutableTensorView& out, const Context& context);

/// Rounds x + residual into `summed`, which has the residual's dtype, and normalises that into `out`. All four have one
/// shape.
ARCWELD_API void add_rms_norm(const NormProblem& problem, const TensorView& residual, const MutableTensorView& out,
                              const MutableTensorView& summed, const Context& context);

/// `rms_norm` times silu(gate), in the same pass. `gate` and `out` have the shape of `x`.
ARCWELD_API void gated_rms_norm(const NormProblem& problem, const TensorView& gate, const MutableTensorView& out,
                                const Context& context);

/// `bias` is [width], and `out` has the shape of `x`.
ARCWELD_API void layer_norm(const NormProblem& problem, const std::optional<TensorView>& bias,
                            const MutableTensorView& out, const Context& context);

/// The gradients of sum(grad_out * out). It serves `add_rms_norm` too: `problem.x` is then that op's `summed`, and
/// `grad_summed` is added to the gradient of `x`. Parameters' gradients are summed in fp32, in a fixed order.
ARCWELD_API void rms_norm_backward(const NormProblem& problem, const TensorView& grad_out,
                                   const std::optional<TensorView>& grad_summed, const RmsNormGradients& gradients,
                                   const Context& context);

/// The gradients of sum(grad_out * out).
ARCWELD_API void gated_rms_norm_backward(const NormProblem& problem, const TensorView& gate, const TensorView& grad_out,
                                         const GatedRmsNormGradients& gradients, const Context& context);

/// The gradients of sum(grad_out * out).
ARCWELD_API void layer_norm_backward(const NormProblem& problem, const TensorView& grad_out,
                                     const LayerNormGradients& gradients, const Context& context);

/// The workspace that each op needs for the same arguments. None of these reads a tensor's data.
///@{
ARCWELD_API std::size_t rms_norm_workspace_bytes(const NormProblem& problem, const MutableTensorView& out,
                                                 const Context& context);
ARCWELD_API std::size_t add_rms_norm_workspace_bytes(const NormProblem& problem, const TensorView& residual,
                                                     const MutableTensorView& out, const MutableTensorView& summed,
                                                     const Context& context);
ARCWELD_API std::size_t gated_rms_norm_workspace_bytes(const NormProblem& problem, const TensorView& gate,
                                                       const MutableTensorView& out, const Context& context);
ARCWELD_API std::size_t layer_norm_workspace_bytes(const NormProblem& problem, const std::optional<TensorView>& bias,
                                                   const MutableTensorView& out, const Context& context);
ARCWELD_API std::size_t rms_norm_backward_workspace_bytes(const NormProblem& problem, const TensorView& grad_out,
                                                          const std::optional<TensorView>& grad_summed,
                                                          const RmsNormGradients& gradients, const Context& context);
ARCWELD_API std::size_t gated_rms_norm_backward_workspace_bytes(const NormProblem& problem, const TensorView& gate,
                                                                const TensorView& grad_out,
                                                                const GatedRmsNormGradients& gradients,
                                                                const Context& context);
ARCWELD_API std::size_t layer_norm_backward_workspace_bytes(const NormProblem& problem, const TensorView& grad_out,
                                                            const LayerNormGradients& gradients,
                                                            const Context& context);
///@}

}  // namespace arcweld
