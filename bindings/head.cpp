#include <tvm/ffi/string.h>

#include "arcweld/detail/binding.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

using std::int64_t;

HeadInputs head_inputs(const Arguments& args, Tensor hidden, Tensor weight, Tensor target, OptionalTensor bias) {
  return {.hidden = args.view("hidden", hidden),
          .weight = args.view("weight", weight),
          .target = args.view("target", target),
          .bias = args.view("bias", bias)};
}

int64_t linear_logp(OptionalTensor workspace, int threads, bool force_portable, Tensor hidden, Tensor weight,
                    Tensor target, OptionalTensor bias, double temperature, double logit_scale,
                    std::optional<double> softcap, int64_t ignore_index, Tensor logp, Tensor normalizer) {
  const Arguments args("linear_logp");
  const HeadInputs inputs = head_inputs(args, hidden, weight, target, bias);
  return measure_or_run(workspace, make_context(inputs.hidden.device(), threads, force_portable),
                        linear_logp_workspace_bytes, arcweld::linear_logp, inputs,
                        LogitOptions{temperature, logit_scale, softcap, ignore_index},
                        LinearLogpOutputs{args.view("logp", logp), args.view("normalizer", normalizer)});
}

int64_t linear_logp_backward(OptionalTensor workspace, int threads, bool force_portable, Tensor hidden, Tensor weight,
                             Tensor target, OptionalTensor bias, double temperature, double logit_scale,
                             std::optional<double> softcap, int64_t ignore_index, Tensor normalizer, Tensor grad_logp,
                             OptionalTensor grad_hidden, OptionalTensor grad_weight, OptionalTensor grad_bias) {
  const Arguments args("linear_logp_backward");
  const HeadInputs inputs = head_inputs(args, hidden, weight, target, bias);
  return measure_or_run(workspace, make_context(inputs.hidden.device(), threads, force_portable),
                        linear_logp_backward_workspace_bytes, arcweld::linear_logp_backward, inputs,
                        LogitOptions{temperature, logit_scale, softcap, ignore_index},
                        args.view("normalizer", normalizer), args.view("grad_logp", grad_logp),
                        HeadGradients{args.view("grad_hidden", grad_hidden), args.view("grad_weight", grad_weight),
                                      args.view("grad_bias", grad_bias)});
}

void check_targets(const tvm::ffi::String& op, Tensor target, int64_t vocab, int64_t ignore_index) {
  const std::string_view name(op.data(), op.size());
  detail::check_targets(name, Arguments(name).view("target", target), vocab, ignore_index);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(linear_logp)
ARCWELD_BIND(linear_logp_backward)
ARCWELD_BIND(check_targets)
