// The norms: argument checks, and the choice of back end.
#include "layer/norm.h"

#include <cmath>

#include "arcweld/layer/norm.h"
#include "layer/row_checks.h"

namespace arcweld {
namespace {

using norm::Backward;
using norm::check_input;
using norm::check_output;
using norm::Forward;
using norm::GatedBackward;
using norm::GatedForward;

// A checked pass on its way to a back end.
template <class Pass>
class Call {
 public:
  Call(std::string_view op, const NormProblem& problem, bool is_centered)
      : check(op), op_(op), device_(problem.x.device()) {
    pass.x = check_input(check, "x", problem.x, {"...", "width"});
    pass.weight = check_input(check, "weight", problem.weight, {"width"});
    check.at_most("width", pass.x.width, kMaxNormWidth);
    if (std::isnan(problem.eps) || problem.eps < 0 || problem.eps > std::numeric_limits<float>::max()) {
      check.fail("eps must be finite and at least 0, but is ", problem.eps);
    }
    pass.weight_offset = problem.zero_centered || !problem.weight ? 1 : 0;
    pass.eps = static_cast<float>(problem.eps);
    pass.inverse_width = 1 / static_cast<float>(pass.x.width);
    pass.is_centered = is_centered;
  }

  [[nodiscard]] size_t measure(const Context& context) const { return Arena::measure(on_backend(context)); }
  void run(const Context& context) const { Arena::run(op_, context.workspace, on_backend(context)); }

  Checks check;
  Pass pass{};

 private:
  [[nodiscard]] auto on_backend(const Context& context) const {
    return [this, site = Site::of(device_, context)](Arena& arena) {
      if (pass.x.width > 0) site.run(pass, arena);
    };
  }

  std::string_view op_;
  Device device_;
};

Call<Forward> check_rms(const NormProblem& problem, const MutableTensorView& out) {
  Call<Forward> call("rms_norm", problem, /*is_centered=*/false);
  call.pass.out = check_output(call.check, "out", out, {"...", "width"});
  return call;
}

Call<Forward> check_add_rms(const NormProblem& problem, const TensorView& residual, const MutableTensorView& out,
                            const MutableTensorView& summed) {
  Call<Forward> call("add_rms_norm", problem, /*is_centered=*/false);
  call.pass.residual = check_input(call.check, "residual", residual, {"...", "width"});
  call.pass.out = check_output(call.check, "out", out, {"...", "width"});
  call.pass.summed = check_output(call.check, "summed", summed, {"...", "width"});
  call.check.tensor("summed", summed).dtype_of("residual", residual);
  return call;
}

Call<Forward> check_layer(const NormProblem& problem, const std::optional<TensorView>& bias,
                          const MutableTensorView& out) {
  Call<Forward> call("layer_norm", problem, /*is_centered=*/true);
  call.pass.bias = check_input(call.check, "bias", bias, {"width"});
  call.pass.out = check_output(call.check, "out", out, {"...", "width"});
  return call;
}

Call<GatedForward> check_gated(const NormProblem& problem, const TensorView& gate, const MutableTensorView& out) {
  Call<GatedForward> call("rms_norm", problem, /*is_centered=*/false);
  call.pass.gate = check_input(call.check, "gate", gate, {"...", "width"});
  call.pass.out = check_output(call.check, "out", out, {"...", "width"});
  return call;
}

template <class Pass = Backward, class Gradients>
Call<Pass> check_backward(std::string_view op, const NormProblem& problem, const TensorView& grad_out,
                          const Gradients& gradients) {
  Call<Pass> call(op, problem, std::is_same_v<Gradients, LayerNormGradients>);
  call.pass.grad_out = check_input(call.check, "grad_out", grad_out, {"...", "width"});
  call.pass.grad_x = check_output(call.check, "grad_x", gradients.x, {"...", "width"});
  call.pass.grad_weight = check_output(call.check, "grad_weight", gradients.weight, {"width"});
  return call;
}

Call<Backward> check_rms_backward(const NormProblem& problem, const TensorView& grad_out,
                                  const std::optional<TensorView>& grad_summed, const RmsNormGradients& gradients) {
  Call<Backward> call = check_backward("rms_norm_backward", problem, grad_out, gradients);
  call.pass.grad_summed = check_input(call.check, "grad_summed", grad_summed, {"...", "width"});
  call.pass.grad_residual = check_output(call.check, "grad_residual", gradients.residual, {"...", "width"});
  return call;
}

Call<GatedBackward> check_gated_backward(const NormProblem& problem, const TensorView& gate, const TensorView& grad_out,
                                         const GatedRmsNormGradients& gradients) {
  Call<GatedBackward> call = check_backward<GatedBackward>("rms_norm_backward", problem, grad_out, gradients);
  call.pass.gate = check_input(call.check, "gate", gate, {"...", "width"});
  call.pass.grad_gate = check_output(call.check, "grad_gate", gradients.gate, {"...", "width"});
  return call;
}

Call<Backward> check_layer_backward(const NormProblem& problem, const TensorView& grad_out,
                                    const LayerNormGradients& gradients) {
  Call<Backward> call = check_backward("layer_norm_backward", problem, grad_out, gradients);
  call.pass.grad_bias = check_output(call.check, "grad_bias", gradients.bias, {"width"});
  return call;
}

}  // namespace

void rms_norm(const NormProblem& problem, const MutableTensorView& out, const Context& context) {
  check_rms(problem, out).run(context);
}

size_t rms_norm_workspace_bytes(const NormProblem& problem, const MutableTensorView& out, const Context& context) {
  return check_rms(problem, out).measure(context);
}

void add_rms_norm(const NormProblem& problem, const TensorView& residual, const MutableTensorView& out,
                  const MutableTensorView& summed, const Context& context) {
  check_add_rms(problem, residual, out, summed).run(context);
}

size_t add_rms_norm_workspace_bytes(const NormProblem& problem, const TensorView& residual,
                                    const MutableTensorView& out, const MutableTensorView& summed,
                                    const Context& context) {
  return check_add_rms(problem, residual, out, summed).measure(context);
}

void gated_rms_norm(const NormProblem& problem, const TensorView& gate, const MutableTensorView& out,
                    const Context& context) {
  check_gated(problem, gate, out).run(context);
}

size_t gated_rms_norm_workspace_bytes(const NormProblem& problem, const TensorView& gate, const MutableTensorView& out,
                                      const Context& context) {
  return check_gated(problem, gate, out).measure(context);
}

void layer_norm(const NormProblem& problem, const std::optional<TensorView>& bias, const MutableTensorView& out,
                const Context& context) {
  check_layer(problem, bias, out).run(context);
}

size_t layer_norm_workspace_bytes(const NormProblem& problem, const std::optional<TensorView>& bias,
                                  const MutableTensorView& out, const Context& context) {
  return check_layer(problem, bias, out).measure(context);
}

void rms_norm_backward(const NormProblem& problem, const TensorView& grad_out,
                       const std::optional<TensorView>& grad_summed, const RmsNormGradients& gradients,
                       const Context& context) {
  check_rms_backward(problem, grad_out, grad_summed, gradients).run(context);
}

size_t rms_norm_backward_workspace_bytes(const NormProblem& problem, const TensorView& grad_out,
                                         const std::optional<TensorView>& grad_summed,
                                         const RmsNormGradients& gradients, const Context& context) {
  return check_rms_backward(problem, grad_out, grad_summed, gradients).measure(context);
}

void gated_rms_norm_backward(const NormProblem& problem, const TensorView& gate, const TensorView& grad_out,
                             const GatedRmsNormGradients& gradients, const Context& context) {
  check_gated_backward(problem, gate, grad_out, gradients).run(context);
}

size_t gated_rms_norm_backward_workspace_bytes(const NormProblem& problem, const TensorView& gate,
                                               const TensorView& grad_out, const GatedRmsNormGradients& gradients,
                                               const Context& context) {
  return check_gated_backward(problem, gate, grad_out, gradients).measure(context);
}

void layer_norm_backward(const NormProblem& problem, const TensorView& grad_out, const LayerNormGradients& gradients,
                         const Context& context) {
  check_layer_backward(problem, grad_out, gradients).run(context);
}

size_t layer_norm_backward_workspace_bytes(const NormProblem& problem, const TensorView& grad_out,
                                           const LayerNormGradients& gradients, const Context& context) {
  return check_layer_backward(problem, grad_out, gradients).measure(context);
}

}  // namespace arcweld
