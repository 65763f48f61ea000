// The head: statistics and losses from hidden states, without the logits.
//
// The logits are hidden . weight^T + bias, and softmax.h says what becomes of them.
//
// Inputs may have any strides. Outputs are contiguous. The token count, H and V are each at most 2^30. A target
// outside the vocabulary throws IndexError on the CPU. On a GPU that token gets NaN, and adds nothing to any gradient.
//
// Each op's `_workspace_bytes` gives the workspace that it needs for the same arguments, and reads no tensor's data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/reduction.h"
#include "arcweld/softmax.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct HeadInputs {
  TensorView hidden;                 ///< [..., H]: bfloat16, float16 or float32.
  TensorView weight;                 ///< [V, H], of hidden's type.
  TensorView target;                 ///< [...]: int32 or int64.
  std::optional<TensorView> bias{};  ///< [V], of any of the three float types. -inf bans a token.
  /// Lets a GPU round the operands of float32 products to TF32, for speed. Backward must be given what forward was.
  bool allow_tf32 = false;
};

/// Each gradient has its input's shape, and its type or float32. One that is left out costs nothing.
struct HeadGradients {
  std::optional<MutableTensorView> hidden{};
  std::optional<MutableTensorView> weight{};
  std::optional<MutableTensorView> bias{};
  /// Whether the weight's and the bias's are float32 totals to add to. Otherwise each is overwritten.
  bool accumulate = false;
};

struct LinearLogpOutputs {
  MutableTensorView logp;  ///< [...], float32.
  /// [..., 2], float32: what backward needs to know of each token's softmax. Its meaning is private.
  std::optional<MutableTensorView> normalizer{};
};

/// Each token's log-probability of its target: the short form of `linear_token_stats`.
ARCWELD_API void linear_logp(const HeadInputs& inputs, const LogitOptions& options, const LinearLogpOutputs& outputs,
                             const Context& context);
ARCWELD_API std::size_t linear_logp_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                                    const LinearLogpOutputs& outputs, const Context& context);

/// The gradients of sum(grad_logp * logp). `grad_logp` is [...] and float32, and `normalizer` is forward's.
ARCWELD_API void linear_logp_backward(const HeadInputs& inputs, const LogitOptions& options,
                                      const TensorView& normalizer, const TensorView& grad_logp,
                                      const HeadGradients& gradients, const Context& context);
ARCWELD_API std::size_t linear_logp_backward_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                                             const TensorView& normalizer, const TensorView& grad_logp,
                                                             const HeadGradients& gradients, const Context& context);

/// Room for forward to keep its logits in, which saves backward one product of three. With G = ceil(V / kGroup), and N
/// tokens. What they hold is private, and forward writes only what backward reads.
///
/// The type of `logits` is float16 for 16-bit inputs on a GPU, and otherwise float32. For bfloat16 inputs on a GPU it
/// may also be bfloat16, which saves backward a pass over it. That serves only `grad_logp`, or a cross-entropy without
/// label smoothing, gives no gradient for the bias, and doesn't skip a token whose upstream gradient is 0.
struct KeptLogits {
  static constexpr int kGroup = 64;
  static constexpr int kExtraNotes = 2;

  MutableTensorView logits;  ///< [N, G * kGroup], aligned to 16 bytes.
  MutableTensorView notes;   ///< [N, G + kExtraNotes], float32.
};

/// What links the calls of one step. Forward writes the tensors, and backward only reads them.
struct HeadState {
  static constexpr int kSavedFloats = 4;

  /// [..., kSavedFloats], float32: what backward needs to know of each token's softmax. Its meaning is private.
  std::optional<MutableTensorView> saved{};
  std::optional<KeptLogits> kept{};
  /// Backward uses only its range, and gives this rank's term of the hidden states' gradient.
  std::optional<VocabShard> shard{};
};

/// Each token's log-probability of its target, and as asked its log-sum-exp, entropy and likeliest token.
ARCWELD_API void linear_token_stats(const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                                    const TokenStats& outputs, const Context& context);
ARCWELD_API std::size_t linear_token_stats_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                                           const HeadState& state, const TokenStats& outputs,
                                                           const Context& context);

ARCWELD_API void linear_token_stats_backward(const HeadInputs& inputs, const LogitOptions& options,
                                             const HeadState& state, const TokenStatsGradients& upstream,
                                             const HeadGradients& gradients, const Context& context);
ARCWELD_API std::size_t linear_token_stats_backward_workspace_bytes(const HeadInputs& inputs,
                                                                    const LogitOptions& options, const HeadState& state,
                                                                    const TokenStatsGradients& upstream,
                                                                    const HeadGradients& gradients,
                                                                    const Context& context);

struct LinearCrossEntropyOptions {
  LogitOptions logits{};
  CrossEntropyOptions loss{};
  ReductionOptions reduction{};
};

/// The cross-entropy against each token's target, reduced.
ARCWELD_API void linear_cross_entropy(const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                                      const HeadState& state, const MutableTensorView& loss, const Context& context);
ARCWELD_API std::size_t linear_cross_entropy_workspace_bytes(const HeadInputs& inputs,
                                                             const LinearCrossEntropyOptions& options,
                                                             const HeadState& state, const MutableTensorView& loss,
                                                             const Context& context);

/// `grad_loss` has the loss's shape and type.
ARCWELD_API void linear_cross_entropy_backward(const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                                               const HeadState& state, const TensorView& grad_loss,
                                               const HeadGradients& gradients, const Context& context);
ARCWELD_API std::size_t linear_cross_entropy_backward_workspace_bytes(
    const HeadInputs& inputs, const LinearCrossEntropyOptions& options, const HeadState& state,
    const TensorView& grad_loss, const HeadGradients& gradients, const Context& context);

/// `gradient = upstream * unit`, rounded once, where `unit` is [..., H], float32 and contiguous: a gradient that was
/// made ahead of time, for an upstream gradient of 1. `upstream` is [...] and float32, and a stride of 0 repeats one
/// number. Where it is 0, so is the gradient.
ARCWELD_API void scale_gradient(const TensorView& unit, const TensorView& upstream, const MutableTensorView& gradient,
                                const Context& context);

}  // namespace arcweld
