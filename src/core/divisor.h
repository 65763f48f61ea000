#pragma once

#include <bit>

#include "core/common.h"

namespace arcweld {

// Divides by multiplying, since a GPU's division is a long chain of dependent instructions.
// Exact for any dividend from 0 to 2^31 - 1.
class Divisor {
 public:
  explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        factor_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value))) {}

  [[nodiscard]] ARCWELD_INLINE int value() const { return value_; }

  [[nodiscard]] ARCWELD_INLINE int divide(uint32_t dividend) const {
    return static_cast<int>(uint64_t{dividend} * factor_ >> shift_);
  }
  [[nodiscard]] ARCWELD_INLINE int remainder(uint32_t dividend) const {
    return static_cast<int>(dividend - static_cast<uint32_t>(divide(dividend)) * value_);
  }

 private:
  int value_;
  int shift_;
  uint32_t factor_;
};

}  // namespace arcweld
