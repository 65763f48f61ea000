// A sum in fixed lanes: the compiler may vectorise it, but has no say in its order.
#pragma once

#include "core/common.h"

namespace arcweld {

template <int kLanes>
struct LaneSum {
  ARCWELD_INLINE float& operator[](int lane) { return lanes[lane]; }

  [[nodiscard]] ARCWELD_INLINE float total() const {
    if constexpr (kLanes == 1) {
      return lanes[0];
    } else {
      LaneSum<kLanes / 2> half;
#ifndef __CUDACC__
#pragma omp simd
#endif
      for (int lane = 0; lane < kLanes / 2; ++lane) half[lane] = lanes[lane] + lanes[lane + kLanes / 2];
      return half.total();
    }
  }

  float lanes[kLanes] = {};
};

}  // namespace arcweld
