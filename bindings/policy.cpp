#include "shared.h"

namespace arcweld::binding {
namespace {

PolicyProblem problem(const Call& call) {
  return {call.tensor("logp"),
          policy_inputs(call),
          call.optional_tensor("mask"),
          call.choice<PolicyLevel>("level", {{"token", PolicyLevel::kToken}, {"sequence", PolicyLevel::kSequence}}),
          policy_options(call),
          reduction(call),
          call.optional_tensor("cu_seqlens")};
}

void forward(Call& call) {
  call.run_in_workspace(policy_loss_workspace_bytes, policy_loss, problem(call), policy_outputs(call),
                        call.tensor("masked_logp"));
}

void backward(Call& call) {
  call.run_in_workspace(policy_loss_backward_workspace_bytes, policy_loss_backward, problem(call),
                        call.tensor("grad_loss"), call.tensor("grad_logp"));
}

const Exports kExports{{"policy_loss", forward}, {"policy_loss_backward", backward}};

}  // namespace
}  // namespace arcweld::binding
