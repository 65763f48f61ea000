// The queries, keys and values of an attention layer: three projections, the heads' RMS norms, and rotary.
//
// Types and layouts are as in linear.h, but that norms' weights and the tables may have any float type. Heads are
// [B, S, heads, D] or [S, heads, D], with B * S = M, and D one of 64, 128 and 256. R is a multiple of 16.
#pragma once

#include <cstddef>
#include <optional>

#include "arcweld/dense/linear.h"
#include "arcweld/layer/rotary.h"

namespace arcweld {

/// An RMS norm over each head.
struct HeadNorm {
  std::optional<TensorView> weight{};  ///< [D]. Without it, nothing is scaled.
  double eps = 1e-6;                   ///< At least 0.
  bool zero_centered = false;          ///< Scales by 1 + weight.
};

/// What is done to the queries and the keys, in this order.
struct HeadTransform {
  std::optional<HeadNorm> q_norm{};
  std::optional<HeadNorm> k_norm{};
  RotaryAngles angles;
};

/// All are contiguous.
struct AttentionOutputs {
  MutableTensorView q;
  MutableTensorView k;
  MutableTensorView v;
  /// The projections alone, which backward needs for a side that has a norm.
  std::optional<MutableTensorView> q_unnormed{};
  std::optional<MutableTensorView> k_unnormed{};
};

/// `inputs` has three layers.
ARCWELD_API void attention_inputs(const DenseInputs& inputs, const HeadTransform& transform,
                                  const AttentionOutputs& outputs, const Context& context);
ARCWELD_API std::size_t attention_inputs_workspace_bytes(const DenseInputs& inputs, const HeadTransform& transform,
                                                         const AttentionOutputs& outputs, const Context& context);

struct AttentionUpstream {
  TensorView grad_q;
  TensorView grad_k;
  TensorView grad_v;
  std::optional<TensorView> q_unnormed{};
  std::optional<TensorView> k_unnormed{};
};

struct AttentionGradients {
  /// [M, N], of the three projections side by side: the `grad_out` of `linear_backward`.
  MutableTensorView projected;
  /// [D], contiguous, in any float type.
  std::optional<MutableTensorView> q_weight{};
  std::optional<MutableTensorView> k_weight{};
};

ARCWELD_API void attention_inputs_backward(const AttentionUpstream& upstream, const HeadTransform& transform,
                                           const AttentionGradients& gradients, const Context& context);
ARCWELD_API std::size_t attention_inputs_backward_workspace_bytes(const AttentionUpstream& upstream,
                                                                  const HeadTransform& transform,
                                                                  const AttentionGradients& gradients,
                                                                  const Context& context);

}  // namespace arcweld
