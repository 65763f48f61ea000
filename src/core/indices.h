// Reads a strided vector of int32 or int64.
#pragma once

#include "core/strided.h"

namespace arcweld {

struct Indices {
  static Indices of(const TensorView& tensor) {
    return {.bytes = {static_cast<const std::byte*>(tensor.data()), {tensor.strides()[0] * size_of(tensor.dtype())}},
            .is_int64 = tensor.dtype() == DType::kInt64};
  }

  [[nodiscard]] ARCWELD_INLINE bool is_given() const { return bytes.data != nullptr; }
  [[nodiscard]] ARCWELD_INLINE const std::byte* address(int64_t index) const { return bytes.at(index); }

  // Each type has a register of its own, so a GPU goes on without waiting for the load.
  [[nodiscard]] ARCWELD_INLINE int64_t load(const std::byte* address) const {
    const int64_t wide = is_int64 ? *reinterpret_cast<const int64_t*>(address) : 0;
    const std::int32_t narrow = is_int64 ? 0 : *reinterpret_cast<const std::int32_t*>(address);
    return wide + narrow;
  }

  ARCWELD_INLINE int64_t operator[](int64_t index) const { return load(address(index)); }

  Strided<const std::byte> bytes;
  bool is_int64 = false;
};

}  // namespace arcweld
