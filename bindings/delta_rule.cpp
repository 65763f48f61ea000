#include "arcweld/linear_attention/delta_rule.h"

#include "shared.h"

namespace arcweld::binding {
namespace {

// `a` and `b` are the log-decay and beta, unless there is an `A_log`.
ChunkedRuleProblem problem(const Call& call) {
  ChunkedRuleProblem problem{.q = call.tensor("q"),
                             .k = call.tensor("k"),
                             .v = call.tensor("v"),
                             .gates = DeltaRuleGates{call.tensor("a"), call.tensor("b")},
                             .cu_seqlens = call.optional_tensor("cu_seqlens"),
                             .initial_state = call.optional_tensor("initial_state"),
                             .scale = call.optional_number("scale"),
                             .l2norm = call.flag("l2norm")};
  if (call.has("A_log")) {
    problem.gates = GdnGates{call.tensor("a"), call.tensor("b"), call.tensor("A_log"), call.tensor("dt_bias")};
  }
  if (call.has("state_layout")) problem.state_layout = state_layout(call);
  return problem;
}

void forward(Call& call) {
  call.run_in_workspace(chunked_delta_rule_workspace_bytes, chunked_delta_rule, problem(call),
                        ChunkedRuleOutputs{.out = call.tensor("out"), .state = call.optional_tensor("state")});
}

void backward(Call& call) {
  call.run_in_workspace(
      chunked_delta_rule_backward_workspace_bytes, chunked_delta_rule_backward, problem(call),
      ChunkedRuleUpstream{.out = call.tensor("grad_out"), .state = call.optional_tensor("grad_state")},
      ChunkedRuleGradients{.q = call.tensor("grad_q"),
                           .k = call.tensor("grad_k"),
                           .v = call.tensor("grad_v"),
                           .a = call.optional_tensor("grad_a"),
                           .b = call.optional_tensor("grad_b"),
                           .a_log = call.optional_tensor("grad_A_log"),
                           .dt_bias = call.optional_tensor("grad_dt_bias"),
                           .initial_state = call.optional_tensor("grad_initial_state")});
}

const Exports kExports{{"chunked_delta_rule", forward}, {"chunked_delta_rule_backward", backward}};

}  // namespace
}  // namespace arcweld::binding
