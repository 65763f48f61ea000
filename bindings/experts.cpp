#include "activation.h"
#include "arcweld/moe/grouped_linear.h"
#include "arcweld/moe/mlp.h"
#include "convert.h"
#include "moe_plan.h"

namespace arcweld::binding {
namespace {

using std::int64_t;
using tvm::ffi::String;

GroupedLinearInputs to_inputs(const Arguments& args, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                              const Tensor& begins, const Tensor& ends) {
  return {.x = args.view("x", x),
          .weight = args.view("weight", weight),
          .experts = to_expert_rows(args, begins, ends),
          .bias = args.view("bias", bias)};
}

MoeMlpInputs to_inputs(const Arguments& args, const Tensor& x, const Tensor& weights, const Tensor& gate_up,
                       const Tensor& down, const MoePlan& plan, const String& kind) {
  return {.x = args.view("x", x),
          .plan = plan,
          .weights = args.view("weights", weights),
          .gate_up = args.view("gate_up", gate_up),
          .down = args.view("down", down),
          .kind = to_activation(args, "kind", kind)};
}

int64_t grouped_linear(OptionalTensor workspace, int threads, bool force_portable, Tensor x, Tensor weight,
                       OptionalTensor bias, Tensor begins, Tensor ends, Tensor out) {
  const Arguments args("grouped_linear");
  const GroupedLinearInputs inputs = to_inputs(args, x, weight, bias, begins, ends);
  return measure_or_run(workspace, make_context(inputs.x.device(), threads, force_portable),
                        grouped_linear_workspace_bytes, arcweld::grouped_linear, inputs, args.view("out", out));
}

int64_t grouped_linear_backward(OptionalTensor workspace, int threads, bool force_portable, Tensor x, Tensor weight,
                                OptionalTensor bias, Tensor begins, Tensor ends, Tensor grad_out, OptionalTensor grad_x,
                                OptionalTensor grad_weight, OptionalTensor grad_bias) {
  const Arguments args("grouped_linear_backward");
  const GroupedLinearInputs inputs = to_inputs(args, x, weight, bias, begins, ends);
  const GroupedLinearGradients gradients{.x = args.view("grad_x", grad_x),
                                         .weight = args.view("grad_weight", grad_weight),
                                         .bias = args.view("grad_bias", grad_bias)};
  return measure_or_run(workspace, make_context(inputs.x.device(), threads, force_portable),
                        grouped_linear_backward_workspace_bytes, arcweld::grouped_linear_backward, inputs,
                        args.view("grad_out", grad_out), gradients);
}

int64_t moe_mlp(OptionalTensor workspace, int threads, bool force_portable, Tensor x, Tensor weights, Tensor gate_up,
                Tensor down, Tensor rows, Tensor begins, Tensor ends, const String& kind, Tensor out,
                OptionalTensor projected) {
  const Arguments args("moe_mlp");
  const MoeMlpInputs inputs = to_inputs(args, x, weights, gate_up, down, to_plan(args, rows, begins, ends), kind);
  const MoeMlpOutputs outputs{.out = args.view("out", out), .projected = args.view("projected", projected)};
  return measure_or_run(workspace, make_context(inputs.x.device(), threads, force_portable), moe_mlp_workspace_bytes,
                        arcweld::moe_mlp, inputs, outputs);
}

int64_t moe_mlp_backward(OptionalTensor workspace, int threads, bool force_portable, Tensor x, Tensor weights,
                         Tensor gate_up, Tensor down, Tensor rows, Tensor begins, Tensor ends, const String& kind,
                         Tensor projected, Tensor grad_out, OptionalTensor grad_x, OptionalTensor grad_weights,
                         OptionalTensor grad_gate_up, OptionalTensor grad_down) {
  const Arguments args("moe_mlp_backward");
  const MoeMlpInputs inputs = to_inputs(args, x, weights, gate_up, down, to_plan(args, rows, begins, ends), kind);
  const MoeMlpGradients gradients{.x = args.view("grad_x", grad_x),
                                  .weights = args.view("grad_weights", grad_weights),
                                  .gate_up = args.view("grad_gate_up", grad_gate_up),
                                  .down = args.view("grad_down", grad_down)};
  return measure_or_run(workspace, make_context(inputs.x.device(), threads, force_portable),
                        moe_mlp_backward_workspace_bytes, arcweld::moe_mlp_backward, inputs,
                        args.view("projected", projected), args.view("grad_out", grad_out), gradients);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(grouped_linear)
ARCWELD_BIND(grouped_linear_backward)
ARCWELD_BIND(moe_mlp)
ARCWELD_BIND(moe_mlp_backward)
