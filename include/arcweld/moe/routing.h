// Moves tokens to their experts' rows, and back.
//
// Tokens are [..., H], with the leading dimensions of `plan.rows`, and the rows are [num_rows, H]. Both have one type:
// bfloat16, float16 or float32. H is at most 2^24. Inputs may have any strides, and outputs are contiguous. No function
// here needs a workspace.
//
// A row that no expert owns is written as zeros, and never read. If a slot's row is `num_rows` or more, the CPU throws
// IndexError. On a GPU that slot makes its token NaN in `moe_combine`, and is skipped elsewhere.
#pragma once

#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/moe/plan.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// Copies each token of `x` to its rows of `out`.
ARCWELD_API void moe_dispatch(const TensorView& x, const MoePlan& plan, const MutableTensorView& out,
                              const Context& context);

/// Sums each token's rows of `grad_out` in slot order, in float32.
ARCWELD_API void moe_dispatch_backward(const TensorView& grad_out, const MoePlan& plan, const MutableTensorView& grad_x,
                                       const Context& context);

/// out[t] is the sum of weights[t, i] * y[rows[t, i]] in slot order, in float32. `weights` has the shape of
/// `plan.rows`, and any of the three float types. A skipped slot's weight reaches no result.
ARCWELD_API void moe_combine(const TensorView& y, const TensorView& weights, const MoePlan& plan,
                             const MutableTensorView& out, const Context& context);

/// Each has the shape and type of its argument. The work for one that is left out is skipped.
struct MoeCombineGradients {
  std::optional<MutableTensorView> y{};
  std::optional<MutableTensorView> weights{};
};

/// Reads `y` only for the weights' gradient.
ARCWELD_API void moe_combine_backward(const TensorView& y, const TensorView& weights, const MoePlan& plan,
                                      const TensorView& grad_out, const MoeCombineGradients& gradients,
                                      const Context& context);

}  // namespace arcweld
