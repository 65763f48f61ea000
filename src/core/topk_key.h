// The order of every top-k.
#pragma once

#include <bit>
#include <cmath>

#include "core/common.h"

namespace arcweld::topk {

// NaN counts as -inf.
ARCWELD_INLINE float without_nan(float score) {
#ifdef __CUDA_ARCH__
  return fmaxf(score, -kInfinity);
#else
  return score > -kInfinity ? score : -kInfinity;  // Unlike fmaxf, this vectorises.
#endif
}

// An integer that orders as the scores do. It is never 0.
ARCWELD_INLINE uint32_t to_level(float score) {
  const auto bits = std::bit_cast<uint32_t>(without_nan(score) + 0.0F);  // The sum turns -0 into +0.
  return bits ^ (static_cast<uint32_t>(static_cast<int>(bits) >> 31) | 0x80000000U);
}

ARCWELD_INLINE float to_score(uint32_t level) {
  return std::bit_cast<float>(level ^ (static_cast<uint32_t>(static_cast<int>(~level) >> 31) | 0x80000000U));
}

// An item's place in the whole order: by score, and then by lower id. No two are equal, and none is 0.
using Key = uint64_t;

ARCWELD_INLINE Key to_key(float score, int id) { return Key{to_level(score)} << 32U | ~static_cast<uint32_t>(id); }
ARCWELD_INLINE uint32_t level_of(Key key) { return static_cast<uint32_t>(key >> 32U); }
ARCWELD_INLINE int id_of(Key key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

}  // namespace arcweld::topk
