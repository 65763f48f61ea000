// `moe_mlp`: argument checks, and the steps of each pass.
//
// Backward needs neither the dispatched rows, which it fetches again, nor the experts' outputs. With a the activated
// row, d the token's gradient and u = d * down[e], the router weight's gradient d . (down[e] * a) is also u . a.
// A bias b of that projection adds d . b[e].
#include "arcweld/moe/mlp.h"

#include "arcweld/moe/routing.h"
#include "core/activation_check.h"
#include "moe/expert_weights.h"
#include "moe/gate_backward.h"
#include "moe/products.h"

namespace arcweld {
namespace {

using moe::take_matrix;
using moe::transposed;

constexpr std::string_view kForward = "moe_mlp";
constexpr std::string_view kBackward = "moe_mlp_backward";

// Gathering slows a product by about 7%. Beyond this F, that is more than a copy of its rows takes.
constexpr int kMostGatheredInner = 1024;

moe::Slots check_inputs(Checks& check, const MoeMlpInputs& inputs) {
  check_kind(check, inputs.kind);
  moe::check_tokens(check, inputs.x, inputs.plan);
  const moe::Slots slots = moe::checked_slots(check, inputs.plan, inputs.plan.rows.numel());
  moe::check_weights(check, inputs.weights, inputs.plan);
  moe::check_expert_weight(check, "gate_up", inputs.gate_up, inputs.x, slots.groups, {"2F", "H"});
  moe::check_expert_weight(check, "down", inputs.down, inputs.x, slots.groups, {"H", "F"});
  if (row_count(inputs.gate_up) != 2 * col_count(inputs.down)) {
    check.fail("gate_up must have shape [E, 2 * F, H] with F = ", col_count(inputs.down), " from down, but has shape ",
               to_string(inputs.gate_up.shape()));
  }
  moe::check_expert_bias(check, "gate_up_bias", inputs.gate_up_bias, "2F");
  moe::check_expert_bias(check, "down_bias", inputs.down_bias, "H");
  return slots;
}

void check_projected(Checks& check, const TensorView& projected, const TensorView& x, const moe::Slots& slots) {
  check.tensor("projected", projected).dtype_of("x", x).shape({slots.groups.rows, "2F"}).contiguous();
}

auto forward_pass(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs, const Context& context) {
  Checks check(kForward);
  const moe::Slots slots = check_inputs(check, inputs);
  check.tensor("out", outputs.out).dtype_of("x", inputs.x).shape({"...", "H"}).contiguous();
  if (outputs.projected) check_projected(check, *outputs.projected, inputs.x, slots);
  return [&, slots](Arena& arena) {
    const auto& [x, plan, weights, gate_up, down, kind, interleaved, gate_up_bias, down_bias] = inputs;
    const moe::Products products(slots.groups, x.device(), context, arena);
    const auto take_rows = [&](int width) { return take_matrix(arena, inputs.x, slots.groups.rows, width); };
    const MutableTensorView routed = take_rows(row_count(down));  // The experts' inputs, and then their outputs.
    const MutableTensorView activated = take_rows(col_count(down));
    std::optional<MutableTensorView> projected = outputs.projected;
    if (!projected && !products.fuses(gate_up, col_count(down), std::nullopt))
      projected = take_rows(row_count(gate_up));
    if (arena.is_measuring()) return;

    moe_dispatch(x, plan, routed, context);
    products.run(moe::GatedProjection{routed, gate_up, gate_up_bias, kind, interleaved, projected, activated});
    products.run(moe::Projection{.x = activated, .weight = down, .bias = down_bias, .out = routed});
    moe_combine(routed, weights, plan, outputs.out, context);
  };
}

void check_gradients(Checks& check, const MoeMlpInputs& inputs, const MoeMlpGradients& gradients) {
  if (gradients.x) check.tensor("grad_x", *gradients.x).dtype_of("x", inputs.x).shape({"...", "H"}).contiguous();
  if (gradients.weights) {
    check.tensor("grad_weights", *gradients.weights)
        .dtype_of("weights", inputs.weights)
        .shape({"...", "k"})
        .contiguous();
  }
  moe::check_expert_gradient(check, "grad_gate_up", gradients.gate_up, inputs.gate_up);
  moe::check_expert_gradient(check, "grad_down", gradients.down, inputs.down);
  moe::check_bias_gradient(check, "grad_gate_up_bias", gradients.gate_up_bias, inputs.gate_up_bias);
  moe::check_bias_gradient(check, "grad_down_bias", gradients.down_bias, inputs.down_bias);
}

bool reaches_gate(const MoeMlpGradients& gradients) {
  return gradients.x || gradients.gate_up || gradients.gate_up_bias;
}
bool passes_down(const MoeMlpGradients& gradients) { return reaches_gate(gradients) || gradients.weights; }

// Backward's workspace. Each of the first two holds several things in turn.
struct Buffers {
  MutableTensorView routed;
  MutableTensorView inner;
  MutableTensorView grad_projected;
  float* row_weights;
  int* sources;
  Matrix<float> weight_terms;
};

Buffers take_buffers(Arena& arena, const MoeMlpInputs& inputs, int rows, const MoeMlpGradients& gradients,
                     bool is_fused) {
  const int inner = col_count(inputs.down);
  const int terms = ceil_div(inner, moe::kFeaturesPerTerm);
  const auto take_rows = [&](int width) { return take_matrix(arena, inputs.x, rows, width); };
  return {.routed = take_rows(row_count(inputs.down)),
          .inner = take_rows(is_fused && !gradients.down ? 0 : inner),
          .grad_projected = take_rows(reaches_gate(gradients) ? 2 * inner : 0),
          .row_weights = is_fused || gradients.down_bias ? arena.take<float>(rows) : nullptr,
          .sources = is_fused ? arena.take<int>(rows) : nullptr,
          .weight_terms = is_fused && gradients.weights ? Matrix<float>::take(arena, rows, terms) : Matrix<float>{}};
}

moe::GateBackward gate_backward(const MoeMlpInputs& inputs, const moe::Slots& slots, const TensorView& projected,
                                const MoeMlpGradients& gradients, const Buffers& buffers) {
  const bool reads_bias = inputs.down_bias && gradients.weights;
  return {.slots = slots,
          .weights = Rows::of_vectors(inputs.weights),
          .gating = gating_of(inputs.kind),
          .interleaved = inputs.interleaved,
          .dtype = inputs.x.dtype(),
          .width = col_count(inputs.down),
          .projected = projected.data(),
          .upstream = passes_down(gradients) ? buffers.inner.data() : nullptr,
          .weighted = gradients.down ? buffers.inner.mutable_data() : nullptr,
          .grad_projected = reaches_gate(gradients) ? buffers.grad_projected.mutable_data() : nullptr,
          .grad_weights = gradients.weights ? gradients.weights->mutable_data() : nullptr,
          .row_weights = buffers.row_weights,
          .weight_terms = buffers.weight_terms,
          .down_bias = reads_bias ? matrix_of<const void>(*inputs.down_bias) : Matrix<const void>{},
          .down_bias_dtype = reads_bias ? inputs.down_bias->dtype() : inputs.x.dtype(),
          .grad_out = buffers.routed.data()};
}

// From the gradient's rows in `buffers.routed` to those of the gate and up, and to the router's gradient.
void differentiate_gate(const moe::Products& products, const TensorView& down, const moe::GateBackward& step,
                        const Buffers& buffers, bool is_fused) {
  if (is_fused) {
    products.run(moe::RowSources{step.slots, step.weights, buffers.sources, buffers.row_weights});
    products.run(moe::GateProjectionBackward{buffers.routed, down, step});
    if (step.grad_weights == nullptr) return;
  } else if (step.upstream != nullptr) {
    products.run(moe::Projection{.x = buffers.routed, .weight = transposed(down), .out = buffers.inner});
  }
  products.site().run(step);
}

// The rows of x for the product that gives `gradient`: where they lie, or else copied to `buffers.routed`.
moe::RoutedRows route_x(const moe::Products& products, const MoeMlpInputs& inputs, const TensorView& gradient,
                        const Buffers& buffers) {
  if (buffers.sources != nullptr && col_count(inputs.down) <= kMostGatheredInner) {
    if (const auto tokens = products.gatherable(inputs.x, gradient)) return {*tokens, buffers.sources};
  }
  moe_dispatch(inputs.x, inputs.plan, buffers.routed, products.site().context);
  return {buffers.routed};
}

auto backward_pass(const MoeMlpInputs& inputs, const TensorView& projected, const TensorView& grad_out,
                   const MoeMlpGradients& gradients, const Context& context) {
  Checks check(kBackward);
  const moe::Slots slots = check_inputs(check, inputs);
  check_projected(check, projected, inputs.x, slots);
  check.tensor("grad_out", grad_out).dtype_of("x", inputs.x).shape({"...", "H"});
  check_gradients(check, inputs, gradients);
  return [&, slots](Arena& arena) {
    const moe::Products products(slots.groups, inputs.x.device(), context, arena);
    const bool is_fused = passes_down(gradients) && products.fuses(inputs.down, col_count(inputs.down), projected);
    const Buffers buffers = take_buffers(arena, inputs, slots.groups.rows, gradients, is_fused);
    if (arena.is_measuring() || !(passes_down(gradients) || gradients.down || gradients.down_bias)) return;

    const auto& [routed, inner, grad_projected, row_weights, sources, weight_terms] = buffers;
    moe_dispatch(grad_out, inputs.plan, routed, context);
    differentiate_gate(products, inputs.down, gate_backward(inputs, slots, projected, gradients, buffers), buffers,
                       is_fused);
    if (gradients.gate_up_bias) products.run(moe::RowSums{grad_projected, *gradients.gate_up_bias});
    if (gradients.down_bias) products.run(moe::RowSums{routed, *gradients.down_bias, row_weights});
    if (gradients.down) products.run(moe::OuterSums{{routed}, inner, *gradients.down});
    if (const auto& out = gradients.gate_up) {
      products.run(moe::OuterSums{route_x(products, inputs, *out, buffers), grad_projected, transposed(*out)});
    }
    if (gradients.x) {
      products.run(moe::Projection{.x = grad_projected, .weight = transposed(inputs.gate_up), .out = routed});
      moe_dispatch_backward(routed, inputs.plan, *gradients.x, context);
    }
  };
}

}  // namespace

void moe_mlp(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs, const Context& context) {
  Arena::run(kForward, context.workspace, forward_pass(inputs, outputs, context));
}

size_t moe_mlp_workspace_bytes(const MoeMlpInputs& inputs, const MoeMlpOutputs& outputs, const Context& context) {
  return Arena::measure(forward_pass(inputs, outputs, context));
}

void moe_mlp_backward(const MoeMlpInputs& inputs, const TensorView& projected, const TensorView& grad_out,
                      const MoeMlpGradients& gradients, const Context& context) {
  Arena::run(kBackward, context.workspace, backward_pass(inputs, projected, grad_out, gradients, context));
}

size_t moe_mlp_backward_workspace_bytes(const MoeMlpInputs& inputs, const TensorView& projected,
                                        const TensorView& grad_out, const MoeMlpGradients& gradients,
                                        const Context& context) {
  return Arena::measure(backward_pass(inputs, projected, grad_out, gradients, context));
}

}  // namespace arcweld
