// The head: log-probs from hidden states, without the logits.
//
//   u = logit_scale * (hidden . weight^T + bias)
//   z = (softcap ? softcap * tanh(u / softcap) : u) / temperature
//   logp = z[target] - log sum exp z
//
// Inputs may have any strides. Outputs are contiguous. The token count, H and V are each at most 2^30.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/softmax.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct HeadInputs {
  TensorView hidden;                 ///< [..., H]: bfloat16, float16 or float32.
  TensorView weight;                 ///< [V, H], of hidden's type.
  TensorView target;                 ///< [...]: int32 or int64.
  std::optional<TensorView> bias{};  ///< [V], of any of the three float types. -inf bans a token.
};

struct LinearLogpOutputs {
  MutableTensorView logp;  ///< [...], float32.
  /// [..., 2], float32: what backward needs to know of each token's softmax. Its meaning is private.
  std::optional<MutableTensorView> normalizer{};
};

/// Each gradient has its input's shape and type, and is overwritten. One that is left out costs nothing.
struct HeadGradients {
  std::optional<MutableTensorView> hidden{};
  std::optional<MutableTensorView> weight{};
  std::optional<MutableTensorView> bias{};
};

/// Each token's log-probability of its target.
///
/// A target outside [0, V) throws IndexError on the CPU. On a GPU that token gets NaN, and adds nothing to any
/// gradient.
ARCWELD_API void linear_logp(const HeadInputs& inputs, const LogitOptions& options, const LinearLogpOutputs& outputs,
                             const Context& context);

/// The workspace that `linear_logp` needs for the same arguments. Reads no tensor's data.
ARCWELD_API std::size_t linear_logp_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                                    const LinearLogpOutputs& outputs, const Context& context);

/// The gradients of sum(grad_logp * logp). `grad_logp` is [...] and float32, and `normalizer` is forward's.
ARCWELD_API void linear_logp_backward(const HeadInputs& inputs, const LogitOptions& options,
                                      const TensorView& normalizer, const TensorView& grad_logp,
                                      const HeadGradients& gradients, const Context& context);

/// The workspace that `linear_logp_backward` needs for the same arguments. Reads no tensor's data.
ARCWELD_API std::size_t linear_logp_backward_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                                             const TensorView& normalizer, const TensorView& grad_logp,
                                                             const HeadGradients& gradients, const Context& context);

}  // namespace arcweld
