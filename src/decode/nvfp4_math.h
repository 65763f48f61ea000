// NVFP4's layout and arithmetic, shared by every back end. Free of branches, so that CPU loops vectorise.
//
// Both formats are rounded by an addition. In the sum of a value and a large power of two, the last place is the
// format's step, and the low bits count steps.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#include <cuda_fp4.h>
#endif

#include "arcweld/decode/nvfp4.h"
#include "core/fast_math.h"

namespace arcweld::nvfp4 {

using std::uint8_t;

inline constexpr int kBlockCols = 16;
inline constexpr int kWordCols = 8;  // The nibbles in 32 bits.

// Scales lie in tiles of 128 rows by 4 blocks. A tile has 32 lines, each with a word for four rows that are 32 apart.
inline constexpr int kTileRows = 128;
inline constexpr int kTileBlocks = 4;
inline constexpr int kTileCols = kTileBlocks * kBlockCols;
inline constexpr int kTileBytes = kTileRows * kTileBlocks;
inline constexpr int kTileLines = 32;
inline constexpr int kLineBytes = kTileBytes / kTileLines;

ARCWELD_INLINE int64_t scale_offset(uint32_t row, uint32_t block, uint32_t tiles_across) {
  const uint32_t tile = row / kTileRows * tiles_across + block / kTileBlocks;
  const uint32_t word = row % kTileLines * kLineBytes + row % kTileRows / kTileLines * kTileBlocks;
  return int64_t{tile} * kTileBytes + (word + block % kTileBlocks);
}

ARCWELD_INLINE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
ARCWELD_INLINE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// The larger magnitude. A NaN wins.
ARCWELD_INLINE float max_magnitude(float a, float b) {
#ifdef __CUDA_ARCH__
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
  return result;
#else
  return float_of(std::max(bits_of(fabsf(a)), bits_of(fabsf(b))));
#endif
}

// The largest of `kCount` magnitudes, as a tree.
template <int kCount>
ARCWELD_INLINE float max_magnitude(const float* values) {
  if constexpr (kCount == 1) {
    return *values;
  } else {
    return max_magnitude(max_magnitude<kCount / 2>(values), max_magnitude<kCount / 2>(values + kCount / 2));
  }
}

// A block's scale, in E4M3.
struct Scale {
  static constexpr uint32_t kNaNByte = 0x7F;
  static constexpr float kLargest = 448;
  static constexpr float kLeastNormal = 0x1p-6F;

  uint32_t byte;
  float value;

  // `x` is in [0, 448]. Rounds up, or to nearest even.
  template <bool kUp>
  ARCWELD_INLINE static Scale round(float x) {
    const uint32_t binade = std::max(bits_of(x), bits_of(kLeastNormal)) & bits_of(kInfinity);
    const float rounder = float_of(binade) * 0x1p20F;
    const float nearest = x + rounder;
    const uint32_t sum = bits_of(nearest) + (kUp && nearest - rounder < x ? 1 : 0);
    return {sum - bits_of(rounder) + ((binade - bits_of(kLeastNormal)) >> 20U), float_of(sum) - rounder};
  }

  ARCWELD_INLINE static float decode(uint32_t byte) {
    const uint32_t code = byte & kNaNByte;
    const float normal = float_of(((code - 8) << 20U) + bits_of(kLeastNormal));
    const float finite = code < 8 ? static_cast<float>(code) * (kLeastNormal / 8) : normal;
    return code == kNaNByte ? kNaN : float_of(bits_of(finite) | (byte >> 7U << 31U));
  }
};

inline constexpr float kCodeRounder = 0x1p23F;

// The bits of kCodeRounder, plus the E2M1 code nearest to `magnitude`, ties to even, saturating. The codes lie on four
// lines, of slopes 2, 1, 1/2 and 0, and the right one is always the lowest.
ARCWELD_INLINE uint32_t biased_code(float magnitude) {
  uint32_t lowest = bits_of(fmaf(magnitude, 2, kCodeRounder));
  lowest = std::min(lowest, bits_of(magnitude + (kCodeRounder + 2)));
  lowest = std::min(lowest, bits_of(fmaf(magnitude, 0.5F, kCodeRounder + 4)));
  return std::min(lowest, bits_of(kCodeRounder + 7));
}

// a / b, correctly rounded while nothing overflows or underflows, which spares the GPU a check and a call.
ARCWELD_INLINE float divide_in_range(float a, float b, [[maybe_unused]] float rough_reciprocal) {
#ifdef __CUDA_ARCH__
  const float reciprocal = fmaf(fmaf(-b, rough_reciprocal, 1), rough_reciprocal, rough_reciprocal);
  const float quotient = a * reciprocal;
  return fmaf(fmaf(-b, quotient, a), reciprocal, quotient);
#else
  return a / b;
#endif
}

// Only the device can see a global scale out of range. As NaN it reaches every result.
ARCWELD_INLINE float load_global_scale(const float* global_scale) {
  const float value = global_scale == nullptr ? 1.0F : *global_scale;
  return value >= 1e-30F && value <= 1e30F ? value : kNaN;
}

// How the values of one block become nibbles.
template <Nvfp4Rounding kRounding>
struct BlockEncoder {
  static constexpr bool kIsNearest = kRounding == Nvfp4Rounding::kNearest;

  uint32_t scale_byte;
  float multiplier;

  ARCWELD_INLINE static BlockEncoder of(float amax, float global_scale) {
    // FlashRT leaves out the scales from 256 to 416.
    constexpr float kLastRounded = kIsNearest ? Scale::kLargest : 240;
    const float ideal = global_scale * divide_in_range(amax, 6, 1.0F / 6);
    // An infinite amax makes `ideal` infinite or NaN, and both saturate.
    const Scale scale = Scale::round<!kIsNearest>(ideal <= kLastRounded ? ideal : Scale::kLargest);
    const float multiplier = divide_in_range(global_scale, scale.value, fast_reciprocal(scale.value));
    return {std::isnan(amax + global_scale) ? Scale::kNaNByte : scale.byte, scale.value == 0 ? 0 : multiplier};
  }

  // The nibbles of eight values, the first lowest.
  [[nodiscard]] ARCWELD_INLINE uint32_t pack(const float* values) const {
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
    uint32_t nibbles = 0;
    for (int i = 0; i < kWordCols; i += 2) {
      const float2 pair{scaled(values[i]), scaled(values[i + 1])};
      nibbles |= uint32_t{__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)} << (4 * i);
    }
#else
    const uint32_t nibbles = biased_nibbles<kWordCols>(values) - bits_of(kCodeRounder) * 0x11111111U;
#endif
    return scale_byte == Scale::kNaNByte ? 0 : nibbles;
  }

 private:
  // The value to round to nearest even.
  [[nodiscard]] ARCWELD_INLINE float scaled(float y) const {
    if constexpr (kIsNearest) return y * multiplier;
    // Adding 0 clears the sign of -0. Setting the last bit moves a tie away from zero, and nothing else across one.
    return float_of(bits_of(fmaf(y, multiplier, 0)) | 1U);
  }

  // Not a loop, which would keep the CPU's loop over blocks from being vectorised.
  template <int kCount>
  [[nodiscard]] ARCWELD_INLINE uint32_t biased_nibbles(const float* values) const {
    uint32_t later = 0;
    if constexpr (kCount > 1) later = biased_nibbles<kCount - 1>(values + 1);
    const float value = scaled(*values);
    return shift_in_sign(later, value) * 8 + biased_code(fabsf(value));
  }

  ARCWELD_INLINE static uint32_t shift_in_sign(uint32_t word, float value) {
#ifdef __CUDA_ARCH__
    return __funnelshift_l(bits_of(value), word, 1);
#else
    return word * 2 + (bits_of(value) >> 31U);
#endif
  }
};

// code * scale / global_scale. Only the low four bits of `nibble` count.
ARCWELD_INLINE float decode(uint32_t nibble, float scale, float global_scale) {
  const uint32_t code = nibble & 7U;
  const uint32_t magnitude = code < 2 ? code * bits_of(0.5F) : bits_of(0.5F) + (code << 22U);
  const float product = float_of(magnitude | (nibble >> 3U << 31U)) * scale;
  return copysignf(divide_in_range(product, global_scale, fast_reciprocal(global_scale)), product);
}

}  // namespace arcweld::nvfp4
