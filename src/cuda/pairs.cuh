// Between two runs of elements and one run of their pairs, in registers.
#pragma once

#include "cuda/pack.cuh"

namespace arcweld::gpu {

// Takes two adjacent packs, and leaves their even elements in the first and their odd ones in the second.
template <class T, int kSize>
ARCWELD_DEVICE void unzip(Pack<T, kSize>& first, Pack<T, kSize>& second) {
  if constexpr (kSize > 1) {
    constexpr int kWords = sizeof(first) / sizeof(uint32_t);
    using Words = Vector<uint32_t, kWords>;
    const Words both[2] = {std::bit_cast<Words>(first), std::bit_cast<Words>(second)};
    Words even;
    Words odd;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t* words = &both[2 * i / kWords].values[2 * i % kWords];
      even.values[i] = sizeof(T) == 2 ? __byte_perm(words[0], words[1], 0x5410) : words[0];
      odd.values[i] = sizeof(T) == 2 ? __byte_perm(words[0], words[1], 0x7632) : words[1];
    }
    first = std::bit_cast<Pack<T, kSize>>(even);
    second = std::bit_cast<Pack<T, kSize>>(odd);
  }
}

// The inverse.
template <class T, int kSize>
ARCWELD_DEVICE void zip(Pack<T, kSize>& even, Pack<T, kSize>& odd) {
  if constexpr (kSize > 1) {
    constexpr int kWords = sizeof(even) / sizeof(uint32_t);
    using Words = Vector<uint32_t, kWords>;
    Words both[2];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t first = std::bit_cast<Words>(even).values[i];
      const uint32_t second = std::bit_cast<Words>(odd).values[i];
      uint32_t* words = &both[2 * i / kWords].values[2 * i % kWords];
      words[0] = sizeof(T) == 2 ? __byte_perm(first, second, 0x5410) : first;
      words[1] = sizeof(T) == 2 ? __byte_perm(first, second, 0x7632) : second;
    }
    even = std::bit_cast<Pack<T, kSize>>(both[0]);
    odd = std::bit_cast<Pack<T, kSize>>(both[1]);
  }
}

// The same, before rounding.
template <int kSize>
ARCWELD_DEVICE void zip(float (&first)[kSize], float (&second)[kSize]) {
  float pairs[2 * kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    pairs[2 * i] = first[i];
    pairs[2 * i + 1] = second[i];
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    first[i] = pairs[i];
    second[i] = pairs[kSize + i];
  }
}

}  // namespace arcweld::gpu
