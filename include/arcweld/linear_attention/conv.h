// The short causal convolution ahead of a linear-attention layer. Each channel has its own W weights:
//
//   out[t] = activation(bias + sum over w of weight[w] * x[t - (W - 1) + w])
//
// Every float tensor is bfloat16, float16 or float32, each in a dtype of its own. Inputs may have any strides, and
// outputs are contiguous. Arithmetic is fp32, rounded once. A sequence's results have the same bits alone, packed, or
// cut into calls that hand its state on. Backward needs nothing from forward but its inputs.
#pragma once

#include <cstddef>
#include <optional>

#include "arcweld/activation.h"
#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct ConvProblem {
  TensorView x;                      ///< [B, T, C], with B * T at most 2^30 and C at most 2^24.
  TensorView weight;                 ///< [C, W], with W from 2 to 4.
  std::optional<TensorView> bias{};  ///< [C].
  /// kSilu or kIdentity.
  Activation activation = Activation::kSilu;
  /// [N + 1], int32 or int64. With it B is 1, and sequence n is the tokens from entry n up to the next. Tokens in no
  /// sequence give 0. If an entry falls or leaves [0, T], the CPU throws IndexError, and on a GPU all results are NaN
  /// and all gradients 0. Without it N is B.
  std::optional<TensorView> cu_seqlens{};
  /// [N, W - 1, C]: the inputs before each sequence's first. Without it they are 0.
  std::optional<TensorView> initial_state{};
};

struct ConvOutputs {
  MutableTensorView out;                     ///< [B, T, C].
  std::optional<MutableTensorView> state{};  ///< [N, W - 1, C]: each sequence's last inputs.
};

/// The gradients that arrive for the outputs.
struct ConvUpstream {
  TensorView out;
  std::optional<TensorView> state{};
};

/// The gradients that are wanted. Each has the shape of its input.
struct ConvGradients {
  std::optional<MutableTensorView> x{};
  std::optional<MutableTensorView> weight{};
  std::optional<MutableTensorView> bias{};
  std::optional<MutableTensorView> initial_state{};
};

ARCWELD_API void causal_conv1d(const ConvProblem& problem, const ConvOutputs& outputs, const Context& context);

/// The parameters' gradients are summed in a fixed order.
ARCWELD_API void causal_conv1d_backward(const ConvProblem& problem, const ConvUpstream& upstream,
                                        const ConvGradients& gradients, const Context& context);

/// The workspace that each op needs for the same arguments. Neither reads a tensor's data.
///@{
ARCWELD_API std::size_t causal_conv1d_workspace_bytes(const ConvProblem& problem, const ConvOutputs& outputs,
                                                      const Context& context);
ARCWELD_API std::size_t causal_conv1d_backward_workspace_bytes(const ConvProblem& problem, const ConvUpstream& upstream,
                                                               const ConvGradients& gradients, const Context& context);
///@}

}  // namespace arcweld
