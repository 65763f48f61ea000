// The arithmetic of the norms, for host and device alike.
//
// A row is summed as offsets from a pivot, which is 0 at first. If LayerNorm finds that the mean would cancel most of
// the squares, it sums the row again about that mean. The offsets are then small, and their own mean corrects the
// pivot.
#pragma once

#include <cmath>

#include "core/common.h"

namespace arcweld::norm {

// Sums over a row, of its offsets d and of g = dy * weight. Only backward needs the last two.
struct alignas(16) Sums {
  float d = 0;
  float dd = 0;
  float g = 0;
  float gd = 0;
};

// The mean, if the row needs summing again, and otherwise 0. Squares that overflowed count as cancelling.
ARCWELD_INLINE float better_pivot(const Sums& sums, float inverse_width) {
  constexpr float kMostCancelled = 0.75F;  // Two bits.
  const float mean = sums.d * inverse_width;
  return sums.d * mean - kMostCancelled * sums.dd <= 0 ? 0 : mean;
}

// Turns a row's offsets into its normalised values, and their gradient into the row's.
template <bool kCentered>
class Normalizer {
 public:
  ARCWELD_INLINE Normalizer(const Sums& sums, float inverse_width, float eps) {
    const float mean = kCentered ? sums.d * inverse_width : 0;
    const float variance = kCentered ? std::fma(-mean, mean, sums.dd * inverse_width) : sums.dd * inverse_width;
    scale_ = inverse_root((variance < 0 ? 0 : variance) + eps);
    shift_ = -mean * scale_;
    mean_g_ = sums.g * inverse_width;
    mean_gn_ = (kCentered ? std::fma(-mean, sums.g, sums.gd) : sums.gd) * inverse_width * scale_;
  }

  [[nodiscard]] ARCWELD_INLINE float normalize(float offset) const {
    return kCentered ? std::fma(offset, scale_, shift_) : offset * scale_;
  }

  [[nodiscard]] ARCWELD_INLINE float gradient(float normalized, float dy, float weight) const {
    const float g = kCentered ? std::fma(dy, weight, -mean_g_) : dy * weight;
    return std::fma(-normalized, mean_gn_, g) * scale_;
  }

 private:
  ARCWELD_INLINE static float inverse_root(float value) {
#ifdef __CUDA_ARCH__
    return rsqrtf(value);
#else
    return 1 / std::sqrt(value);
#endif
  }

  float scale_;
  float shift_;
  float mean_g_;
  float mean_gn_;
};

}  // namespace arcweld::norm
