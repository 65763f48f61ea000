#include "arcweld/head.h"

#include "arcweld/detail/binding.h"
#include "head_arguments.h"

namespace arcweld::binding {
namespace {

LinearCrossEntropyOptions loss_options(const Call& call) {
  return {.logits = logit_options(call), .loss = cross_entropy_options(call), .reduction = reduction(call)};
}

void stats_forward(Call& call) {
  call.run_in_workspace(detail::linear_token_stats_workspace_bytes, detail::linear_token_stats, call.op(),
                        head_inputs(call), logit_options(call), head_state(call, shard(call)), token_results(call));
}

void stats_backward(Call& call) {
  call.run_in_workspace(linear_token_stats_backward_workspace_bytes, linear_token_stats_backward, head_inputs(call),
                        logit_options(call), head_backward_state(call), token_upstream(call), head_gradients(call));
}

void loss_forward(Call& call) {
  call.run_in_workspace(linear_cross_entropy_workspace_bytes, linear_cross_entropy, head_inputs(call),
                        loss_options(call), head_state(call, shard(call)), call.tensor("loss"));
}

void loss_backward(Call& call) {
  call.run_in_workspace(linear_cross_entropy_backward_workspace_bytes, linear_cross_entropy_backward, head_inputs(call),
                        loss_options(call), head_backward_state(call), call.tensor("grad_loss"), head_gradients(call));
}

void scale(Call& call) {
  scale_gradient(call.tensor("unit"), call.tensor("upstream"), call.tensor("gradient"), call.context());
}

const Exports kExports{{"scale_gradient", scale},
                       {"linear_token_stats", stats_forward},
                       {"linear_token_stats_backward", stats_backward},
                       {"linear_cross_entropy", loss_forward},
                       {"linear_cross_entropy_backward", loss_backward}};

}  // namespace
}  // namespace arcweld::binding
