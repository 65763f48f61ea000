// A linear layer for each expert, over rows that are sorted by expert.
//
// Tensors are bfloat16, float16 or float32. Sums are fp32, rounded once. Rows that no expert owns are never read, and
// are written as zeros.
#pragma once

#include <cstddef>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/moe/plan.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct GroupedLinearInputs {
  /// [R, K], with any strides.
  TensorView x;
  /// [E, N, K], of `x`'s type, with any strides. It runs at full speed if either of the last two is 1.
  TensorView weight;
  ExpertRows experts;
  /// [E, N], of any float type.
  std::optional<TensorView> bias{};
};

/// out[r] = x[r] * weight[e]^T + bias[e], for the expert e that owns row r. `out` is contiguous [R, N].
ARCWELD_API void grouped_linear(const GroupedLinearInputs& inputs, const MutableTensorView& out,
                                const Context& context);
ARCWELD_API std::size_t grouped_linear_workspace_bytes(const GroupedLinearInputs& inputs, const MutableTensorView& out,
                                                       const Context& context);

/// Each has its input's shape and type, and is left out if it isn't wanted. An expert with no rows gets zeros.
struct GroupedLinearGradients {
  /// Contiguous.
  std::optional<MutableTensorView> x{};
  /// One of its last two strides is 1.
  std::optional<MutableTensorView> weight{};
  /// Contiguous.
  std::optional<MutableTensorView> bias{};
};

ARCWELD_API void grouped_linear_backward(const GroupedLinearInputs& inputs, const TensorView& grad_out,
                                         const GroupedLinearGradients& gradients, const Context& context);
ARCWELD_API std::size_t grouped_linear_backward_workspace_bytes(const GroupedLinearInputs& inputs,
                                                                const TensorView& grad_out,
                                                                const GroupedLinearGradients& gradients,
                                                                const Context& context);

}  // namespace arcweld
