#include "moe/expert_weights.h"

#include "core/overlap.h"
#include "moe/matrices.h"

namespace arcweld::moe {

void check_expert_weight(Checks& check, std::string_view name, const TensorView& weight, const TensorView& x,
                         const Groups& groups, const std::array<Dim, 2>& shape) {
  constexpr int64_t kMostFeatures = 1 << 24;
  if (weight.rank() == 3 && weight.shape()[0] != groups.count) {
    check.fail("the plan doesn't fit: it has ", groups.count, " experts, but ", name, " has shape ",
               to_string(weight.shape()));
  }
  check.tensor(name, weight).dtype_of("x", x).shape({"E", shape[0], shape[1]});
  check.at_most(concat("the larger size of ", name, "'s matrices"), std::max(weight.shape()[1], weight.shape()[2]),
                kMostFeatures);
}

void check_expert_gradient(Checks& check, std::string_view name, const std::optional<MutableTensorView>& gradient,
                           const TensorView& weight) {
  if (!gradient) return;
  check.tensor(name, *gradient).dtype_of("its weight", weight).shape({"E", row_count(weight), col_count(weight)});
  check_writable(check, name, *gradient);
  if (gradient->numel() > 0 && !has_contiguous_rows(*gradient) && !has_contiguous_rows(transposed(*gradient))) {
    check.fail(name, " must have one of its last two strides 1, but has strides ", to_string(gradient->strides()));
  }
}

void check_expert_bias(Checks& check, std::string_view name, const std::optional<TensorView>& bias, const Dim& width) {
  if (bias) check.tensor(name, *bias).floating().shape({"E", width});
}

void check_bias_gradient(Checks& check, std::string_view name, const std::optional<MutableTensorView>& gradient,
                         const std::optional<TensorView>& bias) {
  if (!gradient) return;
  const std::string_view bias_name = name.substr(std::string_view("grad_").size());
  if (!bias) check.fail(name, " must be left out when ", bias_name, " is, but was given");
  check.tensor(name, *gradient).dtype_of(bias_name, *bias).shape({"E", col_count(*bias)}).contiguous();
}

}  // namespace arcweld::moe
