#include "arcweld/layer/norm.h"

#include "call.h"

namespace arcweld::binding {
namespace {

NormProblem problem(const Call& call) {
  return {.x = call.tensor("x"),
          .weight = call.optional_tensor("weight"),
          .eps = call.number("eps"),
          .zero_centered = call.flag("zero_centered")};
}

void rms_forward(Call& call) {
  call.run_in_workspace(rms_norm_workspace_bytes, rms_norm, problem(call), call.tensor("out"));
}

void add_rms_forward(Call& call) {
  call.run_in_workspace(add_rms_norm_workspace_bytes, add_rms_norm, problem(call), call.tensor("residual"),
                        call.tensor("out"), call.tensor("summed"));
}

void gated_forward(Call& call) {
  call.run_in_workspace(gated_rms_norm_workspace_bytes, gated_rms_norm, problem(call), call.tensor("gate"),
                        call.tensor("out"));
}

void layer_forward(Call& call) {
  call.run_in_workspace(layer_norm_workspace_bytes, layer_norm, problem(call), call.optional_tensor("bias"),
                        call.tensor("out"));
}

void rms_backward(Call& call) {
  call.run_in_workspace(
      rms_norm_backward_workspace_bytes, rms_norm_backward, problem(call), call.tensor("grad_out"), std::nullopt,
      RmsNormGradients{.x = call.optional_tensor("grad_x"), .weight = call.optional_tensor("grad_weight")});
}

void add_rms_backward(Call& call) {
  call.run_in_workspace(rms_norm_backward_workspace_bytes, rms_norm_backward, problem(call), call.tensor("grad_out"),
                        call.optional_tensor("grad_summed"),
                        RmsNormGradients{.x = call.optional_tensor("grad_x"),
                                         .weight = call.optional_tensor("grad_weight"),
                                         .residual = call.optional_tensor("grad_residual")});
}

void gated_backward(Call& call) {
  call.run_in_workspace(gated_rms_norm_backward_workspace_bytes, gated_rms_norm_backward, problem(call),
                        call.tensor("gate"), call.tensor("grad_out"),
                        GatedRmsNormGradients{.x = call.optional_tensor("grad_x"),
                                              .weight = call.optional_tensor("grad_weight"),
                                              .gate = call.optional_tensor("grad_gate")});
}

void layer_backward(Call& call) {
  call.run_in_workspace(layer_norm_backward_workspace_bytes, layer_norm_backward, problem(call),
                        call.tensor("grad_out"),
                        LayerNormGradients{.x = call.optional_tensor("grad_x"),
                                           .weight = call.optional_tensor("grad_weight"),
                                           .bias = call.optional_tensor("grad_bias")});
}

const Exports kExports{{"rms_norm", rms_forward},         {"rms_norm_backward", rms_backward},
                       {"add_rms_norm", add_rms_forward}, {"add_rms_norm_backward", add_rms_backward},
                       {"gated_rms_norm", gated_forward}, {"gated_rms_norm_backward", gated_backward},
                       {"layer_norm", layer_forward},     {"layer_norm_backward", layer_backward}};

}  // namespace
}  // namespace arcweld::binding
