#include "head/operand_checks.h"

#include "softmax/options.h"

namespace arcweld::head {

CheckedOperands check_operands(Checks& check, const TensorView& hidden, const TensorView& weight,
                               const std::optional<TensorView>& bias, const std::optional<VocabShard>& shard) {
  check.tensor("hidden", hidden).floating().shape({"...", "H"});
  check.tensor("weight", weight).dtype_of("hidden", hidden).shape({"V", "H"});
  if (bias) check.tensor("bias", *bias).floating().shape({"V"});

  const Rows hidden_rows = Rows::of_vectors(hidden);
  const Rows weight_rows = Rows::of_vectors(weight);
  check.at_most("the number of tokens in hidden", hidden_rows.count, kMaxSize);
  check.at_most("hidden's width H", hidden_rows.width, kMaxSize);
  check.at_most("weight's vocabulary V", weight_rows.count, kMaxSize);
  const softmax::Span span =
      softmax::check_span(check, shard ? std::optional(shard->range) : std::nullopt, weight_rows.count);
  return {{.device = hidden.device(),
           .tokens = static_cast<int>(hidden_rows.count),
           .width = static_cast<int>(hidden_rows.width),
           .vocab = span.count,
           .first_token = span.first,
           .hidden = hidden_rows,
           .weight = weight_rows,
           .bias = bias ? Rows::of_scalars(*bias) : Rows{}},
          span};
}

Gradients check_gradients(Checks& check, const TensorView& weight, const std::optional<TensorView>& bias,
                          const HeadGradients& gradients) {
  const auto check_one = [&](std::string_view name, const std::optional<MutableTensorView>& gradient,
                             std::string_view input_name, const TensorView& input, std::initializer_list<Dim> shape,
                             bool is_total) -> Gradient {
    if (!gradient) return {};
    Checks::Argument argument = check.tensor(name, *gradient);
    if (is_total) argument.dtype({DType::kFloat32});
    if (gradient->dtype() != DType::kFloat32) argument.dtype_of(input_name, input);
    argument.shape(shape).contiguous();
    return {gradient->mutable_data(), gradient->dtype()};
  };
  if (gradients.bias && !bias) check.fail("gradients.bias must be left out when there is no bias, but was given");
  const bool adds = gradients.accumulate;
  return {.hidden = check_one("gradients.hidden", gradients.hidden, "weight", weight, {"...", "H"}, false),
          .weight = check_one("gradients.weight", gradients.weight, "weight", weight, {"V", "H"}, adds),
          .bias = bias ? check_one("gradients.bias", gradients.bias, "bias", *bias, {"V"}, adds) : Gradient{},
          .accumulate = adds};
}

}  // namespace arcweld::head
