// How a loss turns its rows into one number.
#pragma once

#include <cstdint>
#include <variant>

#include "arcweld/tensor.h"

namespace arcweld {

/// With kNone a loss has its tokens' shape. Otherwise it has no dimensions. It is float32 either way.
enum class Reduction : std::uint8_t { kNone, kSum, kMean };

struct ReductionOptions {
  Reduction kind = Reduction::kMean;
  /// What kMean divides the sum by: the number of unmasked rows, a positive number, or a tensor with no dimensions on
  /// the loss's device, float32, int32 or int64. If the count or the tensor is 0, the mean and its gradient are 0.
  std::variant<std::monostate, double, TensorView> divisor{};
};

}  // namespace arcweld
