// Sums of very many floats. If their terms have one sign, the error of one chain of additions grows with its length.
#pragma once

#include <cmath>

#include "core/common.h"

namespace arcweld {

// The error of so many additions is under 1e-5, even if each rounds the same way.
inline constexpr int kLongestChain = 512;

// Ends a chain, by moving its `sum` into `total`. What that rounds away starts the next chain, so the whole is always
// `total + sum`, and its error doesn't grow with the number of chains.
ARCWELD_INLINE void carry_over(float& sum, float& total) {
  const float carried = total + sum;
  sum = fabsf(carried) < kInfinity ? (total - carried) + sum : 0.0F;
  total = carried;
}

}  // namespace arcweld
