#include "arcweld/head/distill.h"
#include "shared.h"

namespace arcweld::binding {
namespace {

LinearDistillInputs inputs(const Call& call) {
  return {
      .student = {call.tensor("hidden"), call.tensor("weight"), call.optional_tensor("bias")},
      .teacher = {call.tensor("teacher_hidden"), call.tensor("teacher_weight"), call.optional_tensor("teacher_bias")},
      .mask = call.optional_tensor("mask"),
      .allow_tf32 = call.flag("allow_tf32")};
}

LinearDistillOptions options(const Call& call) {
  return {.kind = distill_kind(call),
          .beta = call.number("beta"),
          .temperature = call.number("temperature"),
          .teacher_temperature = call.optional_number("teacher_temperature"),
          .logit_scale = call.number("logit_scale"),
          .teacher_logit_scale = call.number("teacher_logit_scale"),
          .softcap = call.optional_number("softcap"),
          .teacher_softcap = call.optional_number("teacher_softcap"),
          .reduction = reduction(call)};
}

LinearDistillState state(const Call& call, const std::optional<VocabShard>& shard) {
  LinearDistillState state{.saved = call.tensor("saved"), .shard = shard};
  if (call.has("kept_logits")) state.kept = {.logits = call.tensor("kept_logits"), .notes = call.tensor("kept_notes")};
  return state;
}

void forward(Call& call) {
  call.run_in_workspace(linear_distill_loss_workspace_bytes, linear_distill_loss, inputs(call), options(call),
                        state(call, shard(call)),
                        LinearDistillOutputs{.loss = call.tensor("loss"), .entropy = call.optional_tensor("entropy")});
}

void backward(Call& call) {
  const std::optional<VocabRange> range = vocab_range(call);
  const auto shard = range ? std::optional(VocabShard{.range = *range}) : std::nullopt;
  const LinearDistillUpstream upstream{.loss = call.optional_tensor("grad_loss"),
                                       .entropy = call.optional_tensor("grad_entropy")};
  call.run_in_workspace(linear_distill_loss_backward_workspace_bytes, linear_distill_loss_backward, inputs(call),
                        options(call), state(call, shard), upstream, head_gradients(call));
}

const Exports kExports{{"linear_distill_loss", forward}, {"linear_distill_loss_backward", backward}};

}  // namespace
}  // namespace arcweld::binding
