// `grouped_linear`: argument checks, and the products of each pass.
#include "arcweld/moe/grouped_linear.h"

#include "arcweld/layer/pointwise.h"
#include "moe/expert_weights.h"
#include "moe/products.h"

namespace arcweld {
namespace {

using moe::Products;

constexpr std::string_view kForward = "grouped_linear";
constexpr std::string_view kBackward = "grouped_linear_backward";

moe::Groups check_inputs(Checks& check, const GroupedLinearInputs& inputs) {
  check.tensor("x", inputs.x).floating().shape({"num_rows", "K"});
  const auto groups = moe::Groups::checked(check, inputs.experts, inputs.x.shape()[0]);
  moe::check_expert_weight(check, "weight", inputs.weight, inputs.x, groups, {"N", "K"});
  moe::check_expert_bias(check, "bias", inputs.bias, "N");
  return groups;
}

// `rows`, or their twin once it is filled.
TensorView aligned(const TensorView& rows, const std::optional<MutableTensorView>& twin, const Context& context) {
  if (!twin) return rows;
  copy(rows, *twin, context);
  return *twin;
}

auto forward_pass(const GroupedLinearInputs& inputs, const MutableTensorView& out, const Context& context) {
  Checks check(kForward);
  const moe::Groups groups = check_inputs(check, inputs);
  check.tensor("out", out).dtype_of("x", inputs.x).shape({"num_rows", "N"}).contiguous();
  return [&, groups](Arena& arena) {
    const Products products(groups, inputs.x.device(), context, arena);
    const auto x_twin = products.take_aligned_twin(arena, inputs.x, inputs.weight);
    if (arena.is_measuring()) return;

    products.run(moe::Projection{.x = aligned(inputs.x, x_twin, context),
                                 .weight = inputs.weight,
                                 .bias = inputs.bias,
                                 .out = out,
                                 .zeroes_unowned_rows = true});
  };
}

auto backward_pass(const GroupedLinearInputs& inputs, const TensorView& grad_out,
                   const GroupedLinearGradients& gradients, const Context& context) {
  Checks check(kBackward);
  const moe::Groups groups = check_inputs(check, inputs);
  check.tensor("grad_out", grad_out).dtype_of("x", inputs.x).shape({"num_rows", "N"});
  if (gradients.x) check.tensor("grad_x", *gradients.x).dtype_of("x", inputs.x).shape({"num_rows", "K"}).contiguous();
  moe::check_expert_gradient(check, "grad_weight", gradients.weight, inputs.weight);
  moe::check_bias_gradient(check, "grad_bias", gradients.bias, inputs.bias);
  return [&, groups](Arena& arena) {
    const Products products(groups, inputs.x.device(), context, arena);
    const auto take_twin = [&](const TensorView& rows, bool is_read) {
      return is_read ? products.take_aligned_twin(arena, rows, inputs.weight) : std::nullopt;
    };
    const auto x_twin = take_twin(inputs.x, gradients.weight.has_value());
    const auto grad_out_twin = take_twin(grad_out, gradients.x || gradients.weight);
    if (arena.is_measuring()) return;

    const TensorView upstream = aligned(grad_out, grad_out_twin, context);
    if (gradients.x) {
      products.run(moe::Projection{
          .x = upstream, .weight = moe::transposed(inputs.weight), .out = *gradients.x, .zeroes_unowned_rows = true});
    }
    if (gradients.weight)
      products.run(moe::OuterSums{{upstream}, aligned(inputs.x, x_twin, context), *gradients.weight});
    if (gradients.bias) products.run(moe::RowSums{upstream, *gradients.bias});
  };
}

}  // namespace

void grouped_linear(const GroupedLinearInputs& inputs, const MutableTensorView& out, const Context& context) {
  Arena::run(kForward, context.workspace, forward_pass(inputs, out, context));
}

size_t grouped_linear_workspace_bytes(const GroupedLinearInputs& inputs, const MutableTensorView& out,
                                      const Context& context) {
  return Arena::measure(forward_pass(inputs, out, context));
}

void grouped_linear_backward(const GroupedLinearInputs& inputs, const TensorView& grad_out,
                             const GroupedLinearGradients& gradients, const Context& context) {
  Arena::run(kBackward, context.workspace, backward_pass(inputs, grad_out, gradients, context));
}

size_t grouped_linear_backward_workspace_bytes(const GroupedLinearInputs& inputs, const TensorView& grad_out,
                                               const GroupedLinearGradients& gradients, const Context& context) {
  return Arena::measure(backward_pass(inputs, grad_out, gradients, context));
}

}  // namespace arcweld
