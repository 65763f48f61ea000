// The plain and the gated layers: argument checks.
#include "core/activation_check.h"
#include "dense/operands.h"
#include "dense/problems.h"

namespace arcweld {
namespace {

using dense::check_rows;

constexpr std::string_view kLinear = "linear";
constexpr std::string_view kLinearBackward = "linear_backward";
constexpr std::string_view kGated = "gated_linear";
constexpr std::string_view kGatedBackward = "gated_linear_backward";

auto linear_pass(const DenseInputs& inputs, const std::optional<TensorView>& residual, const MutableTensorView& out,
                 const Context& context) {
  Checks check(kLinear);
  const auto operands = dense::check_forward(check, inputs, 1, gemm::kMostParts);
  if (residual) check.tensor("residual", *residual).dtype({operands.dtype, DType::kFloat32});
  const DType dtype = residual ? residual->dtype() : operands.dtype;
  const int width = operands.parts.joined_width();
  const dense::Plain problem{
      .operands = operands,
      .is_backward = false,
      .out = check_rows(check, "out", out, dtype, width),
      .residual = residual ? check_rows(check, "residual", *residual, dtype, width) : Matrix<void>{},
      .is_float32 = dtype == DType::kFloat32};
  return dense::pass_of(problem, hopper_site(check, out.device(), context));
}

auto linear_backward_pass(const DenseUpstream& upstream, const MutableTensorView& grad_x, const Context& context) {
  Checks check(kLinearBackward);
  const auto operands = dense::check_backward(check, upstream);
  const dense::Plain problem{.operands = operands,
                             .is_backward = true,
                             .out = check_rows(check, "grad_x", grad_x, operands.dtype, operands.parts.widths[0])};
  return dense::pass_of(problem, hopper_site(check, grad_x.device(), context));
}

auto gated_pass(const DenseInputs& inputs, const GateKind& kind, const GatedLinearOutputs& outputs,
                const Context& context) {
  Checks check(kGated);
  auto operands = dense::check_forward(check, inputs, 2, 2);
  const auto [width, up_width, unused] = operands.parts.widths;
  if (up_width != width) check.fail("weight 1 must have ", width, " rows like weight 0, but has ", up_width);
  check_kind(check, kind);
  operands.parts.is_paired = true;
  const dense::Gate problem{.operands = operands,
                            .gating = gating_of(kind),
                            .activated = check_rows(check, "activated", outputs.activated, operands.dtype, width),
                            .gate_up = outputs.gate_up
                                           ? check_rows(check, "gate_up", *outputs.gate_up, operands.dtype, 2 * width)
                                           : Matrix<void>{}};
  return dense::pass_of(problem, hopper_site(check, inputs.x.device(), context));
}

auto gated_backward_pass(const DenseUpstream& upstream, const TensorView& gate_up, const GateKind& kind,
                         const GatedLinearGradients& gradients, const Context& context) {
  Checks check(kGatedBackward);
  const auto operands = dense::check_backward(check, upstream);
  const int width = operands.parts.widths[0];
  check_kind(check, kind);
  const dense::GateBackward problem{
      .operands = operands,
      .gating = gating_of(kind),
      .gate_up = check_rows(check, "gate_up", gate_up, operands.dtype, 2 * width),
      .grad_gate_up = check_rows(check, "grad_gate_up", gradients.gate_up, operands.dtype, 2 * width),
      .activated = gradients.activated ? check_rows(check, "activated", *gradients.activated, operands.dtype, width)
                                       : Matrix<void>{}};
  return dense::pass_of(problem, hopper_site(check, gate_up.device(), context));
}

}  // namespace

void linear(const DenseInputs& inputs, const std::optional<TensorView>& residual, const MutableTensorView& out,
            const Context& context) {
  Arena::run(kLinear, context.workspace, linear_pass(inputs, residual, out, context));
}

size_t linear_workspace_bytes(const DenseInputs& inputs, const std::optional<TensorView>& residual,
                              const MutableTensorView& out, const Context& context) {
  return Arena::measure(linear_pass(inputs, residual, out, context));
}

void linear_backward(const DenseUpstream& upstream, const MutableTensorView& grad_x, const Context& context) {
  Arena::run(kLinearBackward, context.workspace, linear_backward_pass(upstream, grad_x, context));
}

size_t linear_backward_workspace_bytes(const DenseUpstream& upstream, const MutableTensorView& grad_x,
                                       const Context& context) {
  return Arena::measure(linear_backward_pass(upstream, grad_x, context));
}

void gated_linear(const DenseInputs& inputs, const GateKind& kind, const GatedLinearOutputs& outputs,
                  const Context& context) {
  Arena::run(kGated, context.workspace, gated_pass(inputs, kind, outputs, context));
}

size_t gated_linear_workspace_bytes(const DenseInputs& inputs, const GateKind& kind, const GatedLinearOutputs& outputs,
                                    const Context& context) {
  return Arena::measure(gated_pass(inputs, kind, outputs, context));
}

void gated_linear_backward(const DenseUpstream& upstream, const TensorView& gate_up, const GateKind& kind,
                           const GatedLinearGradients& gradients, const Context& context) {
  Arena::run(kGatedBackward, context.workspace, gated_backward_pass(upstream, gate_up, kind, gradients, context));
}

size_t gated_linear_backward_workspace_bytes(const DenseUpstream& upstream, const TensorView& gate_up,
                                             const GateKind& kind, const GatedLinearGradients& gradients,
                                             const Context& context) {
  return Arena::measure(gated_backward_pass(upstream, gate_up, kind, gradients, context));
}

}  // namespace arcweld
