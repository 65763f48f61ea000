// What a k-step is, for each size of element. The layers above take all that depends on that size from here.
#pragma once

#include "cuda/wgmma.cuh"
#include "gemm/tile/tile.cuh"

namespace arcweld::gemm::sm90 {

// A k-step spans the swizzle, so a stage has the same bytes whatever its elements.
inline constexpr int kSwizzleBytes = 128;

template <size_t kElementBytes>
struct KStep;

// bf16 and fp16.
template <>
struct KStep<2> {
  static constexpr int kElementBytes = 2;
  static constexpr int kK = kSwizzleBytes / kElementBytes;
  static constexpr int kMmaK = 16;
  static constexpr bool kTakesMNMajor = true;

  template <class Element, Major kMajorA, Major kMajorB, int kCount>
  ARCWELD_DEVICE static void wgmma(float (&strip)[kCount], uint64_t a, uint64_t b, bool accumulate) {
    gpu::wgmma<Element, kMajorA == Major::kMN, kMajorB == Major::kMN>(strip, a, b, accumulate);
  }
};

}  // namespace arcweld::gemm::sm90
