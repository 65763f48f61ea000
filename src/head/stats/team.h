// Who works on one token's lists: a warp on a GPU, and one thread on the CPU. Its members call each function together.
#pragma once

#include "core/common.h"

#ifdef __CUDACC__
#include "cuda/reduce.cuh"
#endif

namespace arcweld::head::team {

#ifdef __CUDA_ARCH__

inline constexpr int kSize = gpu::kWarpSize;

ARCWELD_INLINE int member() { return gpu::lane_index(); }
ARCWELD_INLINE void sync() { __syncwarp(); }
ARCWELD_INLINE bool any(bool holds) { return __any_sync(gpu::kAllLanes, holds ? 1 : 0) != 0; }
ARCWELD_INLINE double sum(double value) { return gpu::warp_sum(value); }
ARCWELD_INLINE float max(float value) { return gpu::warp_max(value); }

// Gives the members that `add` an item their places in a list, in order, and counts them into its `size`.
ARCWELD_INLINE int append(bool adds, int& size) {
  const unsigned adders = __ballot_sync(gpu::kAllLanes, adds ? 1 : 0);
  const int place = size + __popc(adders & ((1U << member()) - 1));
  size += __popc(adders);
  return place;
}

#else

inline constexpr int kSize = 1;

ARCWELD_INLINE int member() { return 0; }
ARCWELD_INLINE void sync() {}
ARCWELD_INLINE bool any(bool holds) { return holds; }
ARCWELD_INLINE double sum(double value) { return value; }
ARCWELD_INLINE float max(float value) { return value; }
ARCWELD_INLINE int append(bool adds, int& size) { return adds ? size++ : size; }

#endif

// Shares the indices below `count` among the members.
template <class Visit>
ARCWELD_INLINE void for_each(int count, const Visit& visit) {
  for (int index = member(); index < count; index += kSize) visit(index);
}

}  // namespace arcweld::head::team
