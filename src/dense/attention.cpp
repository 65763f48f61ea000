// `attention_inputs`: argument checks.
#include "arcweld/dense/attention.h"

#include "dense/operands.h"
#include "dense/problems.h"
#include "layer/rotary_checks.h"

namespace arcweld {
namespace {

constexpr std::string_view kForward = "attention_inputs";
constexpr std::string_view kBackward = "attention_inputs_backward";

dense::Norm check_norm(Checks& check, std::string_view name, const std::optional<HeadNorm>& norm, int head_dim) {
  return norm ? dense::check_norm(check, name, norm->weight, norm->eps, norm->zero_centered, head_dim) : dense::Norm{};
}

dense::Transform check_transform(Checks& check, std::string_view name, const TensorView& q,
                                 const HeadTransform& transform) {
  const rope::Problem rotation = rope::check_rotation(check, name, q, transform.angles);
  const int head_dim = rotation.width;
  if (head_dim != 64 && head_dim != 128 && head_dim != 256) {
    check.fail(name, " must have heads of 64, 128 or 256, but has shape ", to_string(q.shape()));
  }
  dense::check_packs(check, "cos", transform.angles.cos);
  dense::check_packs(check, "sin", transform.angles.sin);
  if (rotation.pairs > 0 && rotation.sin.strides != rotation.cos.strides) {
    check.fail("sin must have strides ", to_string(transform.angles.cos.strides()), " like cos, but has ",
               to_string(transform.angles.sin.strides()));
  }
  return {.norms = {check_norm(check, "q_norm.weight", transform.q_norm, head_dim),
                    check_norm(check, "k_norm.weight", transform.k_norm, head_dim)},
          .rotation = rotation,
          .inverse_head_dim = 1.0F / static_cast<float>(head_dim)};
}

// Gives the width of a token's heads.
int check_heads(Checks& check, std::string_view name, const TensorView& heads, DType dtype, const TensorView& q) {
  const int axis = q.rank() - 2;
  const auto size = [&](int each) { return static_cast<int>(q.shape()[each]); };
  const int64_t count = heads.rank() == q.rank() ? heads.shape()[axis] : 1;
  check.at_most("a token's size heads * D", count * size(axis + 1), rope::kMaxTokenSize);
  Checks::Argument argument = check.tensor(name, heads).dtype({dtype});
  if (axis == 1) argument.shape({size(0), static_cast<int>(count), size(2)});
  if (axis == 2) argument.shape({size(0), size(1), static_cast<int>(count), size(3)});
  dense::check_packs(check, name, heads);
  return static_cast<int>(count) * size(axis + 1);
}

void check_width(const Checks& check, std::string_view name, int width, int expected) {
  if (width != expected) check.fail(name, " must have heads * D = ", expected, ", but has ", width);
}

auto forward_pass(const DenseInputs& inputs, const HeadTransform& transform, const AttentionOutputs& outputs,
                  const Context& context) {
  Checks check(kForward);
  const auto operands = dense::check_forward(check, inputs, gemm::kMostParts, gemm::kMostParts);
  const dense::Transform checked = check_transform(check, "q", outputs.q, transform);
  if (checked.rotation.tokens != operands.rows()) {
    check.fail("q must have B * S = ", operands.rows(), " as in x, but has shape ", to_string(outputs.q.shape()));
  }
  const auto output = [&](std::string_view name, const std::optional<MutableTensorView>& heads, int part) -> void* {
    if (!heads) return nullptr;
    check_width(check, name, check_heads(check, name, *heads, operands.dtype, outputs.q), operands.parts.widths[part]);
    check.tensor(name, *heads).contiguous();
    return heads->mutable_data();
  };
  const dense::Heads problem{
      .operands = operands,
      .transform = checked,
      .outs = {output("q", outputs.q, 0), output("k", outputs.k, 1), output("v", outputs.v, 2)},
      .unnormed = {output("q_unnormed", outputs.q_unnormed, 0), output("k_unnormed", outputs.k_unnormed, 1)}};
  return dense::pass_of(problem, hopper_site(check, inputs.x.device(), context));
}

auto backward_pass(const AttentionUpstream& upstream, const HeadTransform& transform,
                   const AttentionGradients& gradients, const Context& context) {
  Checks check(kBackward);
  const TensorView& q = upstream.grad_q;
  check.tensor("grad_q", q).dtype({DType::kBFloat16, DType::kFloat16});
  const dense::Transform checked = check_transform(check, "grad_q", q, transform);
  gemm::Parts parts;
  const auto add_part = [&](std::string_view name, const TensorView& heads) {
    parts.add(check_heads(check, name, heads, q.dtype(), q));
    return rope::heads_of(heads);
  };
  const auto unnormed = [&](std::string_view name, const std::optional<TensorView>& heads, int part) {
    if (!checked.norms[part].is_on) return HeadVectors{};
    if (!heads) check.fail(name, " must be given, since that side has a norm");
    check_width(check, name, check_heads(check, name, *heads, q.dtype(), q), parts.widths[part]);
    return rope::heads_of(*heads);
  };
  const auto weight_gradient = [&](std::string_view name, const std::optional<MutableTensorView>& gradient, int part) {
    if (!gradient) return dense::HeadsBackward::WeightGradient{};
    if (checked.norms[part].weight == nullptr) check.fail(name, " is wanted, but there is no such weight");
    check.tensor(name, *gradient).floating().shape({checked.rotation.width}).contiguous();
    return dense::HeadsBackward::WeightGradient{gradient->mutable_data(), gradient->dtype()};
  };

  const std::array heads{add_part("grad_q", q), add_part("grad_k", upstream.grad_k),
                         add_part("grad_v", upstream.grad_v)};
  check.tensor("grad_projected", gradients.projected).shape({checked.rotation.tokens, parts.joined_width()});
  const dense::HeadsBackward problem{
      .dtype = q.dtype(),
      .parts = parts,
      .transform = checked,
      .upstream = heads,
      .unnormed = {unnormed("q_unnormed", upstream.q_unnormed, 0), unnormed("k_unnormed", upstream.k_unnormed, 1)},
      .grad_projected =
          dense::check_rows(check, "grad_projected", gradients.projected, q.dtype(), parts.joined_width()),
      .grad_weights = {weight_gradient("grad_q_weight", gradients.q_weight, 0),
                       weight_gradient("grad_k_weight", gradients.k_weight, 1)}};
  return dense::pass_of(problem, hopper_site(check, q.device(), context));
}

}  // namespace

void attention_inputs(const DenseInputs& inputs, const HeadTransform& transform, const AttentionOutputs& outputs,
                      const Context& context) {
  Arena::run(kForward, context.workspace, forward_pass(inputs, transform, outputs, context));
}

size_t attention_inputs_workspace_bytes(const DenseInputs& inputs, const HeadTransform& transform,
                                        const AttentionOutputs& outputs, const Context& context) {
  return Arena::measure(forward_pass(inputs, transform, outputs, context));
}

void attention_inputs_backward(const AttentionUpstream& upstream, const HeadTransform& transform,
                               const AttentionGradients& gradients, const Context& context) {
  Arena::run(kBackward, context.workspace, backward_pass(upstream, transform, gradients, context));
}

size_t attention_inputs_backward_workspace_bytes(const AttentionUpstream& upstream, const HeadTransform& transform,
                                                 const AttentionGradients& gradients, const Context& context) {
  return Arena::measure(backward_pass(upstream, transform, gradients, context));
}

}  // namespace arcweld
