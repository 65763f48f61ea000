// Activations, copy, fill and add: argument checks, and what each asks of the elementwise machinery.
#include "arcweld/layer/pointwise.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "arcweld/detail/pointwise.h"
#include "core/activation_check.h"
#include "core/overlap.h"
#include "layer/elementwise.h"

namespace arcweld {
namespace {

using elementwise::Operation;

struct Named {
  std::string_view name;
  const TensorView& tensor;
};

void check_output(const Checks& check, const Named& output, std::initializer_list<Named> inputs) {
  check_writable(check, output.name, output.tensor);
  for (const Named& input : inputs) check_apart_or_same(check, input.name, input.tensor, output.name, output.tensor);
}

// The two halves of the last dimension.
std::pair<TensorView, TensorView> halves(const TensorView& merged) {
  const int last = merged.rank() - 1;
  std::array<int64_t, kMaxRank> sizes{};
  std::ranges::copy(merged.shape(), sizes.begin());
  sizes[last] /= 2;
  const auto shape = Dims(std::span(sizes).first(merged.rank()));
  const int64_t offset = merged.numel() == 0 ? 0 : sizes[last] * merged.strides()[last] * size_of(merged.dtype());
  const auto at = [&](const void* data) {
    return TensorView(data, merged.dtype(), shape, merged.strides(), merged.device());
  };
  return {at(merged.data()), at(static_cast<const std::byte*>(merged.data()) + offset)};
}

// Returns the gate and up, and fixes "..." as the shape of each.
std::pair<TensorView, TensorView> check_gated(Checks& check, const TensorView& gate,
                                              const std::optional<TensorView>& up, const GateKind& kind) {
  check_kind(check, kind);
  check.tensor("gate", gate).floating();
  if (!up && (gate.rank() == 0 || gate.shape()[gate.rank() - 1] % 2 != 0)) {
    check.fail("gate must have an even last dimension when up is left out, but has shape ", to_string(gate.shape()));
  }
  const auto parts = up ? std::pair(gate, *up) : halves(gate);
  check.tensor(up ? "gate" : "each half of gate", parts.first).shape({"..."});
  check.tensor("up", parts.second).dtype_of("gate", gate).shape({"..."});
  return parts;
}

void check_gradient(Checks& check, const Named& gradient, const Named& input) {
  check.tensor(gradient.name, gradient.tensor).dtype_of(input.name, input.tensor);
  if (gradient.tensor.shape() != input.tensor.shape()) {
    check.fail(gradient.name, " must have shape ", to_string(input.tensor.shape()), " like ", input.name,
               ", but has shape ", to_string(gradient.tensor.shape()));
  }
  check_writable(check, gradient.name, gradient.tensor);
}

}  // namespace

void activation(const TensorView& x, Activation kind, const MutableTensorView& out, const Context& context) {
  Checks check("activation");
  check_kind(check, kind);
  check.tensor("x", x).floating().shape({"..."});
  check.tensor("out", out).dtype_of("x", x).shape({"..."});
  check_output(check, {"out", out}, {{"x", x}});
  elementwise::run({Operation::kActivate, {kind}}, {&x, &out}, context);
}

void activation_backward(const TensorView& x, Activation kind, const TensorView& grad_out,
                         const MutableTensorView& grad_x, const Context& context) {
  Checks check("activation_backward");
  check_kind(check, kind);
  check.tensor("x", x).floating().shape({"..."});
  check.tensor("grad_out", grad_out).dtype_of("x", x).shape({"..."});
  check.tensor("grad_x", grad_x).dtype_of("x", x).shape({"..."});
  check_output(check, {"grad_x", grad_x}, {{"x", x}, {"grad_out", grad_out}});
  elementwise::run({Operation::kActivateBackward, {kind}}, {&x, &grad_out, &grad_x}, context);
}

void gated_activation(const TensorView& gate, const std::optional<TensorView>& up, const GateKind& kind,
                      const MutableTensorView& out, const Context& context) {
  Checks check("gated_activation");
  const auto [gates, ups] = check_gated(check, gate, up, kind);
  check.tensor("out", out).dtype_of("gate", gate).shape({"..."});
  check_output(check, {"out", out}, {{"gate", gates}, {"up", ups}});
  elementwise::run({Operation::kGate, gating_of(kind)}, {&gates, &ups, &out}, context);
}

void gated_activation_backward(const TensorView& gate, const std::optional<TensorView>& up, const GateKind& kind,
                               const TensorView& grad_out, const GatedActivationGradients& gradients,
                               const Context& context) {
  Checks check("gated_activation_backward");
  const auto [gates, ups] = check_gated(check, gate, up, kind);
  check.tensor("grad_out", grad_out).dtype_of("gate", gate).shape({"..."});
  if (gradients.up && !up) check.fail("grad_up must be left out when up is, but was given");
  if (gradients.gate) check_gradient(check, {"grad_gate", *gradients.gate}, {"gate", gate});
  if (gradients.up) check_gradient(check, {"grad_up", *gradients.up}, {"up", ups});

  std::optional<TensorView> grad_gates = gradients.gate;
  std::optional<TensorView> grad_ups = gradients.up;
  if (grad_gates && !up) std::tie(grad_gates, grad_ups) = halves(*grad_gates);
  const std::initializer_list<Named> inputs{{"gate", gates}, {"up", ups}, {"grad_out", grad_out}};
  if (grad_gates) check_output(check, {"grad_gate", *grad_gates}, inputs);
  if (grad_ups) check_output(check, {"grad_up", *grad_ups}, inputs);
  if (grad_gates && grad_ups) check_apart(check, "grad_up", *grad_ups, "grad_gate", *grad_gates);

  if (!grad_gates && !grad_ups) return;
  // Without a clamp, only the gate's gradient depends on `up`. If nothing does, a tensor read anyway stands in.
  const bool reads_up = grad_gates || std::holds_alternative<Swiglu>(kind);
  elementwise::run({Operation::kGateBackward, gating_of(kind)},
                   {&gates, reads_up ? &ups : &grad_out, &grad_out, grad_gates ? &*grad_gates : nullptr,
                    grad_ups ? &*grad_ups : nullptr},
                   context);
}

void detail::gated_activation_both_ways(const TensorView& gate, const TensorView& up, const GateKind& kind,
                                        const TensorView& grad_out, const MutableTensorView& grad_gate,
                                        const MutableTensorView& grad_up, const MutableTensorView& out,
                                        const Context& context) {
  Checks check("gated_activation_backward");
  check_gated(check, gate, up, kind);
  check.tensor("grad_out", grad_out).dtype_of("gate", gate).shape({"..."});
  for (const Named& result : {Named{"grad_gate", grad_gate}, Named{"grad_up", grad_up}, Named{"out", out}}) {
    check_gradient(check, result, {"gate", gate});
  }
  elementwise::run({Operation::kGateBothWays, gating_of(kind)}, {&gate, &up, &grad_out, &grad_gate, &grad_up, &out},
                   context);
}

void copy(const TensorView& x, const MutableTensorView& out, const Context& context) {
  Checks check("copy_");
  check.tensor("out", out).floating().shape({"..."});
  check.tensor("x", x).floating().shape({"..."});
  check_output(check, {"out", out}, {{"x", x}});
  elementwise::run({Operation::kCopy}, {&x, &out}, context);
}

void fill(float value, const MutableTensorView& out, const Context& context) {
  Checks check("fill_");
  check.tensor("out", out).floating();
  check_writable(check, "out", out);
  elementwise::run({.operation = Operation::kFill, .constant = value}, {&out}, context);
}

void add(const TensorView& a, const TensorView& b, const MutableTensorView& out, const Context& context) {
  Checks check("add");
  check.tensor("a", a).floating().shape({"..."});
  check.tensor("b", b).floating().shape({"..."});
  check.tensor("out", out).floating().shape({"..."});
  check_output(check, {"out", out}, {{"a", a}, {"b", b}});
  const bool is_ordered = a.dtype() <= b.dtype();
  elementwise::run({Operation::kAdd}, {is_ordered ? &a : &b, is_ordered ? &b : &a, &out}, context);
}

}  // namespace arcweld
