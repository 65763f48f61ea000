// float16 on the CPU.
#pragma once

#include <algorithm>
#include <bit>

#include "core/common.h"

namespace arcweld::cpu {

// Eigen's conversions of float16 branch, so loops over them stay scalar. These select, and give the same bits.
class Half {
 public:
  Half() = default;

  ARCWELD_INLINE explicit Half(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
    // Adding 0.5 rounds to the spacing of subnormals, and leaves their bits at the bottom.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
    const uint32_t normal = (magnitude - kRebias + 0xFFFU + (magnitude >> kShift & 1U)) >> kShift;
    const uint32_t number = magnitude < kRebias + (kLeastNormal << kShift) ? subnormal : std::min(normal, kInfinite);
    const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16U & kSign;
    bits_ = static_cast<std::uint16_t>(sign | (magnitude > 0x7F800000U ? 0x7E00U : number));
  }

  ARCWELD_INLINE explicit operator float() const {
    const uint32_t magnitude = bits_ & ~kSign;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const uint32_t normal = (magnitude << kShift) + (magnitude < kInfinite ? kRebias : 2 * kRebias);
    return std::bit_cast<float>((bits_ & kSign) << 16U | (magnitude < kLeastNormal ? subnormal : normal));
  }

 private:
  static constexpr uint32_t kShift = 23 - 10;
  static constexpr uint32_t kRebias = (127U - 15U) << 23U;
  static constexpr uint32_t kLeastNormal = 0x400;
  static constexpr uint32_t kInfinite = 0x7C00;
  static constexpr uint32_t kSign = 0x8000;

  std::uint16_t bits_ = 0;
};

}  // namespace arcweld::cpu
