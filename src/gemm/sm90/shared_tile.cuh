// The shared memory of Hopper's mainloop: how operands lie in a stage, and how stages change hands.
#pragma once

#include "cuda/wgmma.cuh"
#include "gemm/problems.cuh"
#include "gemm/sm90/maps.cuh"

namespace arcweld::gemm::sm90 {

inline constexpr int kClusterSize = 2;
inline constexpr int kStepK = 64;  // Of one stage.
inline constexpr int kMmaK = 16;
static_assert(kGranuleK % kStepK == 0);

// A worker is a cluster.
ARCWELD_DEVICE int worker_index() { return gpu::block_index() / kClusterSize; }
ARCWELD_DEVICE int worker_count() { return gpu::block_count() / kClusterSize; }

// `kSizeMN` by 64 elements of one operand, of which each of `kClusterSize` blocks loads a part for all.
//
// Either way round it is rows of 128 swizzled bytes. Depth-major: one row for each outer index. Outer-major: panels of
// 64 outer indices, with one row for each depth.
template <class Operand, int kSizeMN, Major kMajor, int kClusterSize, int kMostPerBox = kSizeMN / kClusterSize>
struct alignas(1024) SharedTile {
  static constexpr bool kTransposed = kMajor == Major::kMN;
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kStepK * kRowBytes;
  static constexpr int kPerBox = kTransposed ? gpu::kBoxCols : kMostPerBox;
  static_assert(kSizeMN % kPerBox == 0 && kPerBox % 8 == 0);
  static constexpr bool kHasEqualShares = kSizeMN % (kClusterSize * kPerBox) == 0;

  unsigned char bytes[kSizeMN * kRowBytes];

  static Mapped<Operand> map(const Operand& operand) {
    return Mapped<Operand>::of(operand, kTransposed ? kStepK : kPerBox);
  }

  // Loads the first `count` of the outer indices, which fill whole boxes.
  ARCWELD_DEVICE void load(const Mapped<Operand>& operand, const Group& group, int mn, int count, int k, int rank,
                           gpu::Barrier& landed) {
    const int share = round_up(count / kClusterSize, kPerBox);
#pragma unroll
    for (int offset = 0; offset < kSizeMN / kClusterSize; offset += kPerBox) {
      const int first = rank * share + offset;
      if ((count < kSizeMN || !kHasEqualShares) && (offset >= share || first >= count)) break;
      const auto box = box_at<kTransposed>(operand, group, mn + first, k);
      if constexpr (kClusterSize == 1) {
        gpu::tma_load(bytes + first * kRowBytes, box, landed);
      } else {
        gpu::tma_multicast<kClusterSize>(bytes + first * kRowBytes, box, landed);
      }
    }
  }

  // Loads every part, for this block only.
  ARCWELD_DEVICE void load_alone(const Mapped<Operand>& operand, const Group& group, int mn, int k,
                                 gpu::Barrier& landed) {
#pragma unroll
    for (int first = 0; first < kSizeMN; first += kPerBox) {
      gpu::tma_load(bytes + first * kRowBytes, box_at<kTransposed>(operand, group, mn + first, k), landed);
    }
  }

  [[nodiscard]] ARCWELD_DEVICE uint64_t descriptor() const {
    return gpu::describe_operand(gpu::shared_address(bytes), kPanelBytes);
  }

  // `outer` is a multiple of 64, and `depth` of 16.
  ARCWELD_DEVICE static uint64_t advance(uint64_t descriptor, int mn, int k) {
    return gpu::advance_operand(descriptor, mn * kRowBytes + k * (kTransposed ? kRowBytes : 2));
  }
};

// One thread's place in the ring of stages. The parity flips with each lap.
template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  ARCWELD_DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1U;
  }

  ARCWELD_DEVICE void skip(int steps) {
    const auto position = static_cast<uint32_t>(stage + steps);
    stage = static_cast<int>(position % kStages);
    parity ^= position / kStages % 2;
  }
};

}  // namespace arcweld::gemm::sm90
