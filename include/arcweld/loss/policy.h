// The clipped policy-gradient loss of PPO, GRPO, GSPO and CISPO. For each unmasked token,
//
//   r = exp(logp - old_logp)        d = ref_logp - logp
//   loss = -weight * min(r * A, clamp(r, 1 - eps_low, 1 + eps_high) * A) + kl_coef * (exp(d) - d - 1)
//
// A ratio exactly on a bound passes gradient. A masked token gives 0, whatever its inputs hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/reduction.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// Each is [...] and float32, with any strides: a stride of 0 gives one value for a whole sequence.
struct PolicyInputs {
  TensorView old_logp;
  TensorView advantages;
  std::optional<TensorView> ref_logp{};
  std::optional<TensorView> weights{};
};

/// With kCispo the first term is -weight * clamp(r, 1 - eps_low, 1 + eps_high) * A * logp, where r is a constant.
enum class PolicyClip : std::uint8_t { kPpo, kCispo };

/// No number may be negative.
struct PolicyOptions {
  double eps_low = 0.2;
  double eps_high = 0.2;
  double kl_coef = 0;  ///< Anything but 0 needs `ref_logp`.
  PolicyClip clip = PolicyClip::kPpo;
  /// Above 1, and only for kPpo. Where A < 0, r is also clipped above it.
  std::optional<double> dual_clip{};
};

/// All are float32 and contiguous. The metrics have no dimensions, and are 0 if every token is masked.
struct PolicyOutputs {
  MutableTensorView loss;
  /// The share of the unmasked tokens whose gradient the clip removed or, with kCispo, whose ratio it changed.
  std::optional<MutableTensorView> clip_fraction{};
  /// The mean of exp(d) - d - 1 over the unmasked tokens. Needs `ref_logp`.
  std::optional<MutableTensorView> kl{};
};

/// With kSequence, r is the exponential of the mean log-ratio of the unmasked tokens along the last dimension.
enum class PolicyLevel : std::uint8_t { kToken, kSequence };

/// A policy loss on log-probs that are already known.
struct PolicyProblem {
  TensorView logp;  ///< [...], float32.
  PolicyInputs inputs;
  std::optional<TensorView> mask{};  ///< [...], of any type. 0 masks a token.
  PolicyLevel level = PolicyLevel::kToken;
  PolicyOptions options{};
  ReductionOptions reduction{};
  /// [sequences + 1], int32 or int64. With it, sequence i of kSequence is tokens [cu_seqlens[i], cu_seqlens[i + 1]) of
  /// the flattened `logp`. Offsets that fall, leave the tokens or miss an unmasked one throw IndexError on the CPU. On
  /// a GPU a token with no sequence gets NaN, and no gradient.
  std::optional<TensorView> cu_seqlens{};
};

/// The loss and its metrics. `masked_logp` is [...], float32 and contiguous, and gets `logp` with 0 for masked tokens.
ARCWELD_API void policy_loss(const PolicyProblem& problem, const PolicyOutputs& outputs,
                             const std::optional<MutableTensorView>& masked_logp, const Context& context);

/// The workspace that `policy_loss` needs for the same arguments. Reads no tensor's data.
ARCWELD_API std::size_t policy_loss_workspace_bytes(const PolicyProblem& problem, const PolicyOutputs& outputs,
                                                    const std::optional<MutableTensorView>& masked_logp,
                                                    const Context& context);

/// The gradient of sum(grad_loss * loss). `grad_loss` is like the loss, and `grad_logp` like `masked_logp`.
ARCWELD_API void policy_loss_backward(const PolicyProblem& problem, const TensorView& grad_loss,
                                      const MutableTensorView& grad_logp, const Context& context);

/// The workspace that `policy_loss_backward` needs for the same arguments. Reads no tensor's data.
ARCWELD_API std::size_t policy_loss_backward_workspace_bytes(const PolicyProblem& problem, const TensorView& grad_loss,
                                                             const MutableTensorView& grad_logp,
                                                             const Context& context);

}  // namespace arcweld
