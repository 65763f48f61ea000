// Distillation from the hidden states of a student and its teacher, without either's logits.
//
// Each side's logits are hidden . weight^T + bias, and softmax.h says what becomes of them. The student's distribution
// is p and the teacher's q, as in loss.h. Strides, sizes and workspaces are as in head.h.
#pragma once

#include <cstddef>
#include <optional>

#include "arcweld/head.h"
#include "arcweld/loss.h"

namespace arcweld {

struct LinearDistillInputs {
  /// The two sides have the same tokens and V, and each its own H and type.
  struct Side {
    TensorView hidden;                 ///< [..., H]: bfloat16, float16 or float32.
    TensorView weight;                 ///< [V, H], of hidden's type.
    std::optional<TensorView> bias{};  ///< [V], of any of the three float types. -inf bans a token.
  };

  Side student;
  Side teacher;
  std::optional<TensorView> mask{};  ///< [...], of any type. A token with 0 gives 0, and costs no product work.
  bool allow_tf32 = false;           ///< As in `HeadInputs`, for both sides.
};

/// Every number is positive.
struct LinearDistillOptions {
  DistillOptions::Kind kind = DistillOptions::Kind::kForwardKl;
  double beta = 0.5;  ///< Below 1. Only kJsd reads it.
  double temperature = 1.0;
  std::optional<double> teacher_temperature{};  ///< Needed unless `temperature` is 1, and it then defaults to 1.
  double logit_scale = 1.0;
  double teacher_logit_scale = 1.0;
  std::optional<double> softcap{};
  std::optional<double> teacher_softcap{};
  ReductionOptions reduction{};
};

/// What links the calls of one step. Forward writes the tensors, and backward only reads them.
struct LinearDistillState {
  static constexpr int kSavedFloats = 8;

  MutableTensorView saved;  ///< [..., kSavedFloats], float32, aligned to 16 bytes. Its meaning is private.
  /// Room for both sides' logits, so with twice the G, and aligned to 64 bytes. It saves two products in backward, and
  /// with kJsd two in forward. They are float32, or float16 for a bfloat16 student on a GPU. With kJsd that also takes
  /// a bfloat16 teacher, and no bias on either side.
  std::optional<KeptLogits> kept{};
  /// Of both weights. With kJsd, forward is three calls, as in `distill_loss`. Backward uses only its range, and gives
  /// this rank's term of the hidden states' gradient.
  std::optional<VocabShard> shard{};
};

struct LinearDistillOutputs {
  MutableTensorView loss;                      ///< float32: [...] or [], as the reduction has it.
  std::optional<MutableTensorView> entropy{};  ///< [...], float32: the student's.
};

/// The gradients that arrive for `LinearDistillOutputs`, in their shapes and type. One that is left out is 0.
struct LinearDistillUpstream {
  std::optional<TensorView> loss{};
  std::optional<TensorView> entropy{};  ///< Only if forward gave the entropy.
};

ARCWELD_API void linear_distill_loss(const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                                     const LinearDistillState& state, const LinearDistillOutputs& outputs,
                                     const Context& context);
ARCWELD_API std::size_t linear_distill_loss_workspace_bytes(const LinearDistillInputs& inputs,
                                                            const LinearDistillOptions& options,
                                                            const LinearDistillState& state,
                                                            const LinearDistillOutputs& outputs,
                                                            const Context& context);

/// The student's gradients. The teacher has none.
ARCWELD_API void linear_distill_loss_backward(const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                                              const LinearDistillState& state, const LinearDistillUpstream& upstream,
                                              const HeadGradients& gradients, const Context& context);
ARCWELD_API std::size_t linear_distill_loss_backward_workspace_bytes(
    const LinearDistillInputs& inputs, const LinearDistillOptions& options, const LinearDistillState& state,
    const LinearDistillUpstream& upstream, const HeadGradients& gradients, const Context& context);

}  // namespace arcweld
