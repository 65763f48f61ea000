// A cross-entropy's weight for each token of the vocabulary.
#pragma once

#include "core/common.h"

namespace arcweld::softmax {

struct ClassWeights {
  const float* data = nullptr;
  int64_t stride = 0;
  int count = 0;
  bool are_given = false;  // An empty tensor's data may be null.

  // 0 outside the vocabulary, so that a bad target or a tile's margin reads nothing.
  [[nodiscard]] ARCWELD_INLINE float operator[](int64_t token) const {
    return token >= 0 && token < count ? data[token * stride] : 0.0F;
  }

  // Those of a shard that starts at token `first`, by column.
  [[nodiscard]] ClassWeights from(int first) const {
    return first < count ? ClassWeights{data + first * stride, stride, count - first, true} : ClassWeights{};
  }
};

}  // namespace arcweld::softmax
