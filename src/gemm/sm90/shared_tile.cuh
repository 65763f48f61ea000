// Operands in shared memory, and their product into an accumulator.
#pragma once

#include "gemm/sm90/k_step.cuh"
#include "gemm/tile/accumulator.cuh"

namespace arcweld::gemm::sm90 {

// Of a shared tile, and so the least that anything beside one takes.
inline constexpr int kTileAlignment = 1024;

// One k-step of `kSize` rows of A or columns of B, as TMA writes it and wgmma reads it.
//
// Either way round it is lines of 128 swizzled bytes. K-major: one line for each index of M or N. MN-major: panels of a
// line's worth of those, with one line for each k.
template <class KStepType, int kSize, Major kLayout>
struct alignas(kTileAlignment) SharedTile {
  using Step = KStepType;
  static constexpr int kSizeMN = kSize;
  static constexpr Major kMajor = kLayout;
  static constexpr bool kIsMNMajor = kMajor == Major::kMN;
  static_assert(!kIsMNMajor || Step::kTakesMNMajor);

  unsigned char bytes[kSizeMN * kSwizzleBytes];

  // `mn` starts a swizzle atom of eight lines, or a panel.
  ARCWELD_DEVICE void* at(int mn) { return bytes + mn * kSwizzleBytes; }

  [[nodiscard]] ARCWELD_DEVICE uint64_t descriptor() const {
    return gpu::describe_operand(gpu::shared_address(bytes), Step::kK * kSwizzleBytes);
  }

  // `mn` is as for `at`, and `k` a multiple of `Step::kMmaK`.
  ARCWELD_DEVICE static uint64_t advance(uint64_t descriptor, int mn, int k) {
    return gpu::advance_operand(descriptor,
                                mn * kSwizzleBytes + k * (kIsMNMajor ? kSwizzleBytes : Step::kElementBytes));
  }
};

// Starts acc = a * b, or acc += a * b, on the rows of `a` from `first_row` on. For a whole warpgroup. The wgmmas are
// one committed group, which the caller awaits.
template <class Element, bool kAccumulate, class Acc, class A, class B>
ARCWELD_DEVICE void mma(Acc& acc, const A& a, int first_row, const B& b) {
  using Step = KStep<sizeof(Element)>;
  static_assert(std::is_same_v<typename A::Step, Step> && std::is_same_v<typename B::Step, Step>);
  static_assert(Acc::kCols <= B::kSizeMN);
  const uint64_t rows = A::advance(a.descriptor(), first_row, 0);
  const uint64_t cols = b.descriptor();
  gpu::wgmma_begin();
#pragma unroll
  for (int k = 0; k < Step::kK; k += Step::kMmaK) {
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
      Step::template wgmma<Element, A::kMajor, B::kMajor>(acc.strips[strip],
                                                          A::advance(rows, strip * Acc::kStripRows, k),
                                                          B::advance(cols, 0, k), kAccumulate || k > 0);
    }
  }
  gpu::wgmma_commit();
}

// Waits for all of this warp's wgmmas. Only then may it read `acc`.
template <class Acc>
ARCWELD_DEVICE void await_mma(Acc& acc) {
  gpu::wgmma_await<0>();
#pragma unroll
  for (auto& strip : acc.strips) gpu::pin_registers(strip);
}

}  // namespace arcweld::gemm::sm90
