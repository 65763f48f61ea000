// The shared memory of Hopper's main loop: how operands lie in a stage, and how stages change hands.
#pragma once

#include "cuda/wgmma.cuh"
#include "gemm/product.cuh"
#include "gemm/sm90_maps.cuh"

namespace arcweld::gemm::sm90 {

inline constexpr int kClusterBlocks = 2;
inline constexpr int kStepDepth = 64;  // Of one stage.
inline constexpr int kWgmmaDepth = 16;
static_assert(kDepthGranule % kStepDepth == 0);

// A worker is a cluster.
ARCWELD_DEVICE int worker_index() { return gpu::block_index() / kClusterBlocks; }
ARCWELD_DEVICE int worker_count() { return gpu::block_count() / kClusterBlocks; }

// `kOuter` by 64 elements of one operand, of which each of `kSharers` blocks loads a part for all.
//
// Either way round it is rows of 128 swizzled bytes. Depth-major: one row for each outer index. Outer-major: panels of
// 64 outer indices, with one row for each depth.
template <class Operand, int kOuter, Major kMajor, int kSharers, int kMostPerBox = kOuter / kSharers>
struct alignas(1024) OperandStage {
  static constexpr bool kTransposed = kMajor == Major::kOuter;
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kStepDepth * kRowBytes;
  static constexpr int kOuterPerBox = kTransposed ? gpu::kBoxCols : kMostPerBox;
  static_assert(kOuter % kOuterPerBox == 0 && kOuterPerBox % 8 == 0);
  static constexpr bool kHasEqualShares = kOuter % (kSharers * kOuterPerBox) == 0;

  unsigned char bytes[kOuter * kRowBytes];

  static Mapped<Operand> map(const Operand& operand) {
    return Mapped<Operand>::of(operand, kTransposed ? kStepDepth : kOuterPerBox);
  }

  // Loads the first `count` of the outer indices, which fill whole boxes.
  ARCWELD_DEVICE void load(const Mapped<Operand>& operand, const Group& group, int outer, int count, int depth,
                           int sharer, gpu::Barrier& landed) {
    const int share = round_up(count / kSharers, kOuterPerBox);
#pragma unroll
    for (int offset = 0; offset < kOuter / kSharers; offset += kOuterPerBox) {
      const int first = sharer * share + offset;
      if ((count < kOuter || !kHasEqualShares) && (offset >= share || first >= count)) break;
      const auto box = box_at<kTransposed>(operand, group, outer + first, depth);
      if constexpr (kSharers == 1) {
        gpu::tma_load(bytes + first * kRowBytes, box, landed);
      } else {
        gpu::tma_broadcast<kSharers>(bytes + first * kRowBytes, box, landed);
      }
    }
  }

  // Loads every part, for this block only.
  ARCWELD_DEVICE void load_alone(const Mapped<Operand>& operand, const Group& group, int outer, int depth,
                                 gpu::Barrier& landed) {
#pragma unroll
    for (int first = 0; first < kOuter; first += kOuterPerBox) {
      gpu::tma_load(bytes + first * kRowBytes, box_at<kTransposed>(operand, group, outer + first, depth), landed);
    }
  }

  [[nodiscard]] ARCWELD_DEVICE uint64_t descriptor() const {
    return gpu::describe_operand(gpu::shared_address(bytes), kPanelBytes);
  }

  // `outer` is a multiple of 64, and `depth` of 16.
  ARCWELD_DEVICE static uint64_t advance(uint64_t descriptor, int outer, int depth) {
    return gpu::advance_operand(descriptor, outer * kRowBytes + depth * (kTransposed ? kRowBytes : 2));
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
