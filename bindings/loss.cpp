#include "arcweld/loss.h"

#include "shared.h"

namespace arcweld::binding {
namespace {

TargetedLogits targeted_logits(const Call& call) {
  return {.logits = call.tensor("logits"), .target = call.tensor("target"), .shard = shard(call)};
}

MaskedLogits masked_logits(const Call& call) {
  return {.logits = call.tensor("logits"), .mask = call.optional_tensor("mask"), .shard = shard(call)};
}

std::optional<ForBackward> for_backward(const Call& call) {
  if (!call.has("saved")) return std::nullopt;
  return ForBackward{.saved = call.tensor("saved"), .gradient = call.optional_tensor("unit_gradient")};
}

LossOutputs loss_outputs(const Call& call) { return {.loss = call.tensor("loss"), .for_backward = for_backward(call)}; }

DistillOptions distill_options(const Call& call) {
  using Format = DistillOptions::Format;
  return {.kind = distill_kind(call),
          .teacher_format = call.choice<Format>(
              "teacher_format", {{"logits", Format::kLogits}, {"probabilities", Format::kProbabilities}}),
          .temperature = call.number("temperature"),
          .teacher_temperature = call.optional_number("teacher_temperature"),
          .logit_scale = call.number("logit_scale"),
          .beta = call.number("beta")};
}

void stats_forward(Call& call) {
  call.run_in_workspace(token_stats_workspace_bytes, token_stats, targeted_logits(call), logit_options(call),
                        TokenStatsOutputs{.stats = token_results(call), .for_backward = for_backward(call)});
}

void cross_entropy_forward(Call& call) {
  call.run_in_workspace(cross_entropy_workspace_bytes, cross_entropy, targeted_logits(call), logit_options(call),
                        cross_entropy_options(call), reduction(call), loss_outputs(call));
}

void z_loss_forward(Call& call) {
  call.run_in_workspace(z_loss_workspace_bytes, z_loss, masked_logits(call), call.number("logit_scale"),
                        reduction(call), loss_outputs(call));
}

void grpo_forward(Call& call) {
  call.run_in_workspace(
      grpo_loss_workspace_bytes, grpo_loss, targeted_logits(call), logit_options(call), policy_inputs(call),
      policy_options(call), reduction(call),
      GrpoOutputs{.policy = policy_outputs(call), .logp = call.tensor("logp"), .for_backward = for_backward(call)});
}

void distill_forward(Call& call) {
  call.run_in_workspace(distill_loss_workspace_bytes, distill_loss, masked_logits(call), call.tensor("teacher"),
                        distill_options(call), reduction(call), loss_outputs(call));
}

void any_loss_backward(Call& call) {
  loss_backward({.logits = call.tensor("logits"),
                 .saved = call.tensor("saved"),
                 .teacher = call.optional_tensor("teacher"),
                 .class_weight = call.optional_tensor("class_weight"),
                 .shard = vocab_range(call)},
                call.tensor("grad_loss"), {call.tensor("grad_logits"), call.flag("is_from_forward")}, call.context());
}

void stats_backward(Call& call) {
  token_stats_backward(call.tensor("logits"), call.tensor("saved"), token_upstream(call), call.tensor("grad_logits"),
                       call.context());
}

const Exports kExports{{"token_stats", stats_forward},
                       {"cross_entropy", cross_entropy_forward},
                       {"z_loss", z_loss_forward},
                       {"grpo_loss", grpo_forward},
                       {"distill_loss", distill_forward},
                       {"loss_backward", any_loss_backward},
                       {"token_stats_backward", stats_backward}};

}  // namespace
}  // namespace arcweld::binding
