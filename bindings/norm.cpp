#include "arcweld/layer/norm.h"

#include "convert.h"

namespace arcweld::binding {
namespace {

using std::int64_t;

NormProblem to_problem(const Arguments& args, const Tensor& x, const OptionalTensor& weight, double eps,
                       bool zero_centered) {
  return {.x = args.view("x", x), .weight = args.view("weight", weight), .eps = eps, .zero_centered = zero_centered};
}

int64_t rms_norm(OptionalTensor workspace, int threads, bool force_portable, Tensor x, OptionalTensor weight,
                 double eps, bool zero_centered, Tensor out) {
  const Arguments args("rms_norm");
  const NormProblem problem = to_problem(args, x, weight, eps, zero_centered);
  return measure_or_run(workspace, make_context(problem.x.device(), threads, force_portable), rms_norm_workspace_bytes,
                        arcweld::rms_norm, problem, args.view("out", out));
}

int64_t add_rms_norm(OptionalTensor workspace, int threads, bool force_portable, Tensor x, OptionalTensor weight,
                     double eps, bool zero_centered, Tensor residual, Tensor out, Tensor summed) {
  const Arguments args("add_rms_norm");
  const NormProblem problem = to_problem(args, x, weight, eps, zero_centered);
  const TensorView added = args.view("residual", residual);  // Ahead of `summed`, which has its dtype.
  return measure_or_run(workspace, make_context(problem.x.device(), threads, force_portable),
                        add_rms_norm_workspace_bytes, arcweld::add_rms_norm, problem, added, args.view("out", out),
                        args.view("summed", summed));
}

int64_t layer_norm(OptionalTensor workspace, int threads, bool force_portable, Tensor x, OptionalTensor weight,
                   double eps, bool zero_centered, OptionalTensor bias, Tensor out) {
  const Arguments args("layer_norm");
  const NormProblem problem = to_problem(args, x, weight, eps, zero_centered);
  return measure_or_run(workspace, make_context(problem.x.device(), threads, force_portable),
                        layer_norm_workspace_bytes, arcweld::layer_norm, problem, args.view("bias", bias),
                        args.view("out", out));
}

int64_t rms_norm_backward(OptionalTensor workspace, int threads, bool force_portable, Tensor x, OptionalTensor weight,
                          double eps, bool zero_centered, Tensor grad_out, OptionalTensor grad_summed,
                          OptionalTensor grad_x, OptionalTensor grad_weight, OptionalTensor grad_residual) {
  const Arguments args("rms_norm_backward");
  const NormProblem problem = to_problem(args, x, weight, eps, zero_centered);
  const RmsNormGradients gradients{.x = args.view("grad_x", grad_x),
                                   .weight = args.view("grad_weight", grad_weight),
                                   .residual = args.view("grad_residual", grad_residual)};
  return measure_or_run(workspace, make_context(problem.x.device(), threads, force_portable),
                        rms_norm_backward_workspace_bytes, arcweld::rms_norm_backward, problem,
                        args.view("grad_out", grad_out), args.view("grad_summed", grad_summed), gradients);
}

int64_t layer_norm_backward(OptionalTensor workspace, int threads, bool force_portable, Tensor x, OptionalTensor weight,
                            double eps, bool zero_centered, Tensor grad_out, OptionalTensor grad_x,
                            OptionalTensor grad_weight, OptionalTensor grad_bias) {
  const Arguments args("layer_norm_backward");
  const NormProblem problem = to_problem(args, x, weight, eps, zero_centered);
  const LayerNormGradients gradients{.x = args.view("grad_x", grad_x),
                                     .weight = args.view("grad_weight", grad_weight),
                                     .bias = args.view("grad_bias", grad_bias)};
  return measure_or_run(workspace, make_context(problem.x.device(), threads, force_portable),
                        layer_norm_backward_workspace_bytes, arcweld::layer_norm_backward, problem,
                        args.view("grad_out", grad_out), gradients);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(rms_norm)
ARCWELD_BIND(add_rms_norm)
ARCWELD_BIND(layer_norm)
ARCWELD_BIND(rms_norm_backward)
ARCWELD_BIND(layer_norm_backward)
