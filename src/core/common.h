// What host and device code both need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define ARCWELD_INLINE __host__ __device__ __forceinline__
#else
#define ARCWELD_INLINE inline __attribute__((always_inline))
#endif

namespace arcweld {

using std::int64_t;
using std::size_t;
using std::uint32_t;
using std::uint64_t;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();
inline constexpr int64_t kMiB = int64_t{1} << 20;

template <class Int, class Step>
ARCWELD_INLINE constexpr Int ceil_div(Int value, Step step) {
  return (value + step - 1) / step;
}

template <class Int, class Step>
ARCWELD_INLINE constexpr Int round_up(Int value, Step step) {
  return ceil_div(value, step) * step;
}

inline bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace arcweld
