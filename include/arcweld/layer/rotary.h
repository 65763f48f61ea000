// Rotary position embeddings. Each pair (x1, x2) among the first R elements of a head becomes
//
//   y1 = x1 * cos - x2 * sin        y2 = x2 * cos + x1 * sin
//
// in float32, rounded once. The elements from R on pass through.
//
// `x` is [B, S, heads, D] or [S, heads, D], in bfloat16, float16 or float32. Every tensor may have any strides, as long
// as the one that is written overlaps neither itself nor the angles. B * S is at most 2^30, and heads * D at most 2^24.
#pragma once

#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

enum class RotaryPairing : std::uint8_t {
  /// Element i pairs with i + R/2, as in Llama and GPT-NeoX.
  kHalves,
  /// Element 2i pairs with 2i + 1, as in GPT-J and GLM.
  kInterleaved,
};

/// A batch size of 1 in any of these tensors serves every sequence.
struct RotaryAngles {
  /// [S, R/2] or [B, S, R/2], or with `positions` [P, R/2]. R is at most D. Any of the three float types.
  TensorView cos;
  /// Has the shape and type of `cos`. The two need not have unit norm.
  TensorView sin;
  /// [S] or [B, S], int32 or int64: each token's row of the tables. One outside [0, P) throws IndexError on the CPU. On
  /// a GPU, the whole token becomes NaN, and its gradient 0.
  std::optional<TensorView> positions{};
  RotaryPairing pairing = RotaryPairing::kHalves;
};

/// `out` has the shape and type of `x`. It is `x` itself, or doesn't overlap it.
ARCWELD_API void rotary(const TensorView& x, const RotaryAngles& angles, const MutableTensorView& out,
                        const Context& context);

/// Rotates `x` in place, and doesn't visit the elements that pass through.
ARCWELD_API void rotary_in_place(const MutableTensorView& x, const RotaryAngles& angles, const Context& context);

/// The gradient of either: a rotation the other way. `grad_x` is `grad_out` itself, or doesn't overlap it.
ARCWELD_API void rotary_backward(const TensorView& grad_out, const RotaryAngles& angles,
                                 const MutableTensorView& grad_x, const Context& context);

}  // namespace arcweld
