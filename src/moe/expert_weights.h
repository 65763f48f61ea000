// Checks of the experts' weights, [E, rows, cols], of their biases, and of the gradients of both.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "moe/groups.h"

namespace arcweld::moe {

// `shape` names the last two dimensions. The weight has `x`'s type, and a matrix for each of `groups`.
void check_expert_weight(Checks& check, std::string_view name, const TensorView& weight, const TensorView& x,
                         const Groups& groups, const std::array<Dim, 2>& shape);

void check_expert_gradient(Checks& check, std::string_view name, const std::optional<MutableTensorView>& gradient,
                           const TensorView& weight);

// `width` names the last dimension of [E, width].
void check_expert_bias(Checks& check, std::string_view name, const std::optional<TensorView>& bias, const Dim& width);

// `name` is the bias's after "grad_".
void check_bias_gradient(Checks& check, std::string_view name, const std::optional<MutableTensorView>& gradient,
                         const std::optional<TensorView>& bias);

}  // namespace arcweld::moe
