#include "arcweld/moe/grouped_linear.h"
#include "arcweld/moe/mlp.h"
#include "shared.h"

namespace arcweld::binding {
namespace {

GroupedLinearInputs linear_inputs(const Call& call) {
  return {.x = call.tensor("x"),
          .weight = call.tensor("weight"),
          .experts = expert_rows(call),
          .bias = call.optional_tensor("bias")};
}

MoeMlpInputs mlp_inputs(const Call& call) {
  return {.x = call.tensor("x"),
          .plan = plan(call),
          .weights = call.tensor("weights"),
          .gate_up = call.tensor("gate_up"),
          .down = call.tensor("down"),
          .kind = gate_kind(call),
          .interleaved = call.flag("interleaved"),
          .gate_up_bias = call.optional_tensor("gate_up_bias"),
          .down_bias = call.optional_tensor("down_bias")};
}

void linear_forward(Call& call) {
  call.run_in_workspace(grouped_linear_workspace_bytes, grouped_linear, linear_inputs(call), call.tensor("out"));
}

void linear_backward(Call& call) {
  call.run_in_workspace(grouped_linear_backward_workspace_bytes, grouped_linear_backward, linear_inputs(call),
                        call.tensor("grad_out"),
                        GroupedLinearGradients{.x = call.optional_tensor("grad_x"),
                                               .weight = call.optional_tensor("grad_weight"),
                                               .bias = call.optional_tensor("grad_bias")});
}

void mlp_forward(Call& call) {
  call.run_in_workspace(moe_mlp_workspace_bytes, moe_mlp, mlp_inputs(call),
                        MoeMlpOutputs{.out = call.tensor("out"), .projected = call.optional_tensor("projected")});
}

void mlp_backward(Call& call) {
  call.run_in_workspace(moe_mlp_backward_workspace_bytes, moe_mlp_backward, mlp_inputs(call), call.tensor("projected"),
                        call.tensor("grad_out"),
                        MoeMlpGradients{.x = call.optional_tensor("grad_x"),
                                        .weights = call.optional_tensor("grad_weights"),
                                        .gate_up = call.optional_tensor("grad_gate_up"),
                                        .down = call.optional_tensor("grad_down"),
                                        .gate_up_bias = call.optional_tensor("grad_gate_up_bias"),
                                        .down_bias = call.optional_tensor("grad_down_bias")});
}

const Exports kExports{{"grouped_linear", linear_forward},
                       {"grouped_linear_backward", linear_backward},
                       {"moe_mlp", mlp_forward},
                       {"moe_mlp_backward", mlp_backward}};

}  // namespace
}  // namespace arcweld::binding
