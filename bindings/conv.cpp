#include "arcweld/linear_attention/conv.h"

#include "call.h"

namespace arcweld::binding {
namespace {

ConvProblem problem(const Call& call) {
  using enum Activation;
  return {.x = call.tensor("x"),
          .weight = call.tensor("weight"),
          .bias = call.optional_tensor("bias"),
          .activation = call.has("activation") ? call.choice<Activation>("activation", {{"silu", kSilu}}) : kIdentity,
          .cu_seqlens = call.optional_tensor("cu_seqlens"),
          .initial_state = call.optional_tensor("initial_state")};
}

void forward(Call& call) {
  call.run_in_workspace(causal_conv1d_workspace_bytes, causal_conv1d, problem(call),
                        ConvOutputs{.out = call.tensor("out"), .state = call.optional_tensor("state")});
}

void backward(Call& call) {
  call.run_in_workspace(causal_conv1d_backward_workspace_bytes, causal_conv1d_backward, problem(call),
                        ConvUpstream{.out = call.tensor("grad_out"), .state = call.optional_tensor("grad_state")},
                        ConvGradients{.x = call.optional_tensor("grad_x"),
                                      .weight = call.optional_tensor("grad_weight"),
                                      .bias = call.optional_tensor("grad_bias"),
                                      .initial_state = call.optional_tensor("grad_initial_state")});
}

const Exports kExports{{"causal_conv1d", forward}, {"causal_conv1d_backward", backward}};

}  // namespace
}  // namespace arcweld::binding
