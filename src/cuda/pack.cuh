// Adjacent elements, as one access moves them.
#pragma once

#include <bit>

#include "cuda/floats.cuh"

namespace arcweld::gpu {

// Those of 16 bits stay in pairs, which fill a register and round together. The compiler takes a `Vector` of them apart
// as soon as it is loaded, and so waits for it before it issues the loads behind.
template <class T, int kSize>
class Pack {
 public:
  ARCWELD_DEVICE static Pack rounded(const float (&values)[kSize]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kHasPairs) {
        pack.words_.values[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      } else {
        pack.words_.values[i] = static_cast<T>(values[i]);
      }
    }
    return pack;
  }

  [[nodiscard]] ARCWELD_DEVICE float operator[](int i) const {
    if constexpr (!kHasPairs) {
      return static_cast<float>(words_.values[i]);
    } else if constexpr (kIsBFloat16<T>) {
      return __uint_as_float(i % 2 == 0 ? words_.values[i / 2] << 16U : words_.values[i / 2] & 0xFFFF0000U);
    } else {
      const auto pair = std::bit_cast<__half2_raw>(words_.values[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  }

 private:
  static constexpr bool kHasPairs = sizeof(T) == 2 && kSize > 1;
  static constexpr int kWords = kHasPairs ? kSize / 2 : kSize;

  Vector<std::conditional_t<kHasPairs, uint32_t, T>, kWords> words_;
};

// Asks for the cache line of `global` to be brought into L2. That is allowed before `await_previous_kernel`, since what
// the kernel ahead still writes goes through L2 too.
ARCWELD_DEVICE void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

}  // namespace arcweld::gpu
