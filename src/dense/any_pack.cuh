// A pack of a float type that isn't worth another copy of the kernel.
#pragma once

#include "gemm/epilogues/row_epilogue.cuh"

namespace arcweld::dense {

using Floats = float[gemm::kPackSize];

template <class T>
ARCWELD_DEVICE void widen(const gemm::RowPack<T>& pack, Floats& values) {
#pragma unroll
  for (int i = 0; i < gemm::kPackSize; ++i) values[i] = pack[i];
}

// It stays as it came until it is widened, so that nothing waits for the load before then.
class AnyPack {
 public:
  ARCWELD_DEVICE void load(const void* first, bool is_float32) {
    low_ = static_cast<const uint4*>(first)[0];
    if (is_float32) high_ = static_cast<const uint4*>(first)[1];
  }

  template <class T>
  ARCWELD_DEVICE void widen(Floats& values) const {
    if constexpr (sizeof(T) == 2) {
      dense::widen(std::bit_cast<gemm::RowPack<T>>(low_), values);
    } else {
      const uint32_t words[] = {low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
#pragma unroll
      for (int i = 0; i < gemm::kPackSize; ++i) values[i] = __uint_as_float(words[i]);
    }
  }

 private:
  uint4 low_{};
  uint4 high_{};
};

}  // namespace arcweld::dense
