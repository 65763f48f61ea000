// Reductions and scans over a warp. All of its lanes call them together.
//
// A float sum's bits depend on the order of its tree, so each function here fixes one.
#pragma once

#include <array>
#include <concepts>

#include "cuda/thread.cuh"

namespace arcweld::gpu {

// One level of a butterfly: `peer(value)` is that value in the lane `distance` away.
struct Peer {
  template <class T>
  ARCWELD_DEVICE T operator()(T value) const {
    return __shfl_xor_sync(kAllLanes, value, distance);
  }

  int distance;
};

// Calls `join(peer)` at each level of a butterfly over `kLanes` lanes that are `kStride` apart, the farthest first.
template <int kLanes = kWarpSize, int kStride = 1, class Join>
ARCWELD_DEVICE void butterfly_inwards(const Join& join) {
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) join(Peer{half * kStride});
}

// The same over `lanes` adjacent lanes, a power of two, the nearest first.
template <class Join>
ARCWELD_DEVICE void butterfly_outwards(int lanes, const Join& join) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    join(Peer{distance});
  }
}

struct Max {
  template <class T>
  ARCWELD_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

struct Min {
  template <class T>
  ARCWELD_DEVICE T operator()(T a, T b) const {
    return a < b ? a : b;
  }
};

// Every lane gets the result of each of these.
template <std::floating_point T>
ARCWELD_DEVICE T warp_sum(T value) {
  butterfly_inwards([&](Peer peer) { value += peer(value); });
  return value;
}

template <std::floating_point T, size_t kSize>
ARCWELD_DEVICE std::array<T, kSize> warp_sum(std::array<T, kSize> values) {
  butterfly_inwards([&](Peer peer) {
    for (T& value : values) value += peer(value);
  });
  return values;
}

ARCWELD_DEVICE int warp_sum(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, static_cast<unsigned>(value)));
}

ARCWELD_DEVICE float warp_max(float value) {
  // Flipping a negative float's other bits makes floats order as integers do.
  const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  return __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(value)))));
}

template <std::integral T>
ARCWELD_DEVICE T warp_min(T value) {
  return __reduce_min_sync(kAllLanes, value);
}

ARCWELD_DEVICE unsigned warp_or(unsigned bits) { return __reduce_or_sync(kAllLanes, bits); }

// The sum of this lane's value and all earlier lanes'.
ARCWELD_DEVICE int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

}  // namespace arcweld::gpu
