// The arithmetic of the rotary ops, for host and device alike.
#pragma once

#include <cmath>

#include "core/common.h"

namespace arcweld::rope {

struct Pair {
  float first;
  float second;
};

// Which product is fused is spelled out, so that every kernel and back end gives the same bits.
ARCWELD_INLINE Pair rotate(Pair x, float cos, float sin) {
  return {.first = fmaf(x.first, cos, -(x.second * sin)), .second = fmaf(x.second, cos, x.first * sin)};
}

}  // namespace arcweld::rope
