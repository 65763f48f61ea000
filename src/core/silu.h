// SiLU, for every op that applies it.
#pragma once

#include "core/fast_math.h"

namespace arcweld {

// x / (1 + exp(-x)), with two special-function instructions on a GPU. Rounded to bfloat16, it equals that formula in
// fp32 for every bfloat16 x. The GPU's tanh instruction would save one of the two, and miss a quarter of them.
ARCWELD_INLINE float silu(float x) {
  // Both sides are quartered, because the GPU's reciprocal of anything above 2^126 is 0.
  return (0.25F * x) * fast_reciprocal(fmaf(fast_exp2(-kLog2E * x), 0.25F, 0.25F));
}

}  // namespace arcweld
