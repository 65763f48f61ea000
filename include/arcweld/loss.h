// Losses on logits. `z`, `lse` and `logp` are as in softmax.h, and p = softmax(z).
//
// Logits are [..., V], in bfloat16, float16 or float32. Inputs may have any strides, and are never written. Outputs are
// contiguous. The row count and V are each at most 2^30, and their product at most 2^40.
//
// A masked row gives 0 and no gradient, whatever it holds. A target outside the vocabulary throws IndexError on the
// CPU. On a GPU that row gets NaN, and no gradient. A row's forward results have the same bits in any batch, at any
// stride, and whatever else is asked for.
//
// Each `_workspace_bytes` function gives the workspace that its op needs for the same arguments, and reads no data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/loss/policy.h"
#include "arcweld/reduction.h"
#include "arcweld/softmax.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct TargetedLogits {
  TensorView logits;
  TensorView target;  ///< [...]: int32 or int64.
  std::optional<VocabShard> shard{};
};

struct MaskedLogits {
  TensorView logits;
  std::optional<TensorView> mask{};  ///< [...], of any type. 0 masks a row.
  std::optional<VocabShard> shard{};
};

/// What a forward pass does towards its backward pass.
struct ForBackward {
  static constexpr int kSavedFloats = 12;

  /// [..., kSavedFloats], float32, aligned to 16 bytes: all that backward needs to know of each row, the options
  /// included. Its meaning is private.
  MutableTensorView saved;
  /// Of the logits' shape and type: their gradient, if the loss's is 1. Hopper and the CPU write it without another
  /// read of the logits, on Hopper for a row of up to 1.5 MiB with its teacher's. Token statistics have none.
  std::optional<MutableTensorView> gradient{};
};

struct LossOutputs {
  MutableTensorView loss;  ///< float32: [...] or [], as the reduction has it.
  std::optional<ForBackward> for_backward{};
};

struct TokenStatsOutputs {
  TokenStats stats;
  std::optional<ForBackward> for_backward{};
};

struct GrpoOutputs {
  PolicyOutputs policy;
  MutableTensorView logp;  ///< [...], float32.
  std::optional<ForBackward> for_backward{};
};

/// The teacher's distribution is q = softmax(logit_scale * teacher / teacher_temperature), or the teacher itself.
/// 0 * log 0 is 0.
struct DistillOptions {
  enum class Kind : std::uint8_t {
    kCrossEntropy,  ///< -sum q log p
    kForwardKl,     ///< sum q (log q - log p)
    kReverseKl,     ///< sum p (log p - log q)
    kJsd,           ///< beta KL(q, m) + (1 - beta) KL(p, m), with m = (1 - beta) p + beta q
  };
  enum class Format : std::uint8_t { kLogits, kProbabilities };

  Kind kind = Kind::kForwardKl;
  Format teacher_format = Format::kLogits;
  double temperature = 1.0;  ///< Positive.
  /// Positive. Logits need it unless `temperature` is 1, and it then defaults to 1. Probabilities are taken as given.
  std::optional<double> teacher_temperature{};
  double logit_scale = 1.0;  ///< Positive.
  double beta = 0.5;         ///< In (0, 1). Only kJsd reads it.
};

/// Each token's log-probability of its target, and whichever other statistics `outputs` has room for.
ARCWELD_API void token_stats(const TargetedLogits& inputs, const LogitOptions& options,
                             const TokenStatsOutputs& outputs, const Context& context);
ARCWELD_API std::size_t token_stats_workspace_bytes(const TargetedLogits& inputs, const LogitOptions& options,
                                                    const TokenStatsOutputs& outputs, const Context& context);

/// PyTorch's cross-entropy, plus z_loss * lse^2.
ARCWELD_API void cross_entropy(const TargetedLogits& inputs, const LogitOptions& options,
                               const CrossEntropyOptions& terms, const ReductionOptions& reduction,
                               const LossOutputs& outputs, const Context& context);
ARCWELD_API std::size_t cross_entropy_workspace_bytes(const TargetedLogits& inputs, const LogitOptions& options,
                                                      const CrossEntropyOptions& terms,
                                                      const ReductionOptions& reduction, const LossOutputs& outputs,
                                                      const Context& context);

/// lse^2, with z = logit_scale * logits.
ARCWELD_API void z_loss(const MaskedLogits& inputs, double logit_scale, const ReductionOptions& reduction,
                        const LossOutputs& outputs, const Context& context);
ARCWELD_API std::size_t z_loss_workspace_bytes(const MaskedLogits& inputs, double logit_scale,
                                               const ReductionOptions& reduction, const LossOutputs& outputs,
                                               const Context& context);

/// The loss of loss/policy.h, on the log-probs of the targets.
ARCWELD_API void grpo_loss(const TargetedLogits& inputs, const LogitOptions& options, const PolicyInputs& samples,
                           const PolicyOptions& objective, const ReductionOptions& reduction,
                           const GrpoOutputs& outputs, const Context& context);
ARCWELD_API std::size_t grpo_loss_workspace_bytes(const TargetedLogits& inputs, const LogitOptions& options,
                                                  const PolicyInputs& samples, const PolicyOptions& objective,
                                                  const ReductionOptions& reduction, const GrpoOutputs& outputs,
                                                  const Context& context);

/// `teacher` has the logits' shape, and any of the three float types.
///
/// kJsd needs both softmaxes whole before it can sum, so a shard takes three calls, round two all-gathers. The second
/// has both `gathered` and `own`, and the third gathers what the second left in `own`.
ARCWELD_API void distill_loss(const MaskedLogits& inputs, const TensorView& teacher, const DistillOptions& options,
                              const ReductionOptions& reduction, const LossOutputs& outputs, const Context& context);
ARCWELD_API std::size_t distill_loss_workspace_bytes(const MaskedLogits& inputs, const TensorView& teacher,
                                                     const DistillOptions& options, const ReductionOptions& reduction,
                                                     const LossOutputs& outputs, const Context& context);

/// Forward's arguments, and its `ForBackward::saved`.
struct SavedLoss {
  TensorView logits;
  TensorView saved;
  std::optional<TensorView> teacher{};       ///< For `distill_loss`, and only for it.
  std::optional<TensorView> class_weight{};  ///< For a `cross_entropy` that had one.
  std::optional<VocabRange> shard{};         ///< Needed only beside `class_weight`.
};

struct LogitGradient {
  MutableTensorView logits;  ///< Of the logits' shape and type.
  /// Says that `logits` holds forward's `ForBackward::gradient`. If the device then finds that a reduced loss's
  /// gradient is 1, it does nothing more.
  bool is_from_forward = false;
};

/// The logits' gradient under any of the four losses. `grad_loss` is float32, and has the loss's shape. It needs no
/// workspace, and under a shard no collective.
ARCWELD_API void loss_backward(const SavedLoss& forward, const TensorView& grad_loss, const LogitGradient& gradient,
                               const Context& context);

/// The same for `token_stats`.
ARCWELD_API void token_stats_backward(const TensorView& logits, const TensorView& saved,
                                      const TokenStatsGradients& upstream, const MutableTensorView& gradient,
                                      const Context& context);

}  // namespace arcweld
