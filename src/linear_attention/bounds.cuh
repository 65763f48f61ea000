// The check of packed sequences' bounds on a GPU, where they can't raise.
#pragma once

#include "cuda/thread.cuh"

namespace arcweld::gpu {

// Whether `bound(0)` to `bound(count)` fall anywhere, or leave [0, tokens]. A whole block asks, and takes them in turn.
template <class Bound>
ARCWELD_DEVICE bool are_bad_bounds(Bound bound, int count, int64_t tokens) {
  bool is_bad = false;
  for (int index = thread_index(); index <= count; index += static_cast<int>(blockDim.x)) {
    const int64_t end = bound(index);
    is_bad |= end < (index == 0 ? 0 : bound(index - 1)) || end > tokens;
  }
  return __syncthreads_or(static_cast<int>(is_bad)) != 0;
}

}  // namespace arcweld::gpu
