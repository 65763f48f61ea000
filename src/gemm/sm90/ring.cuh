// The barriers of a ring of stages, between one producer thread and the warps that multiply.
#pragma once

#include "cuda/ptx_sm90.cuh"

namespace arcweld::gemm::sm90 {

// One thread's place in a ring. The parity flips with each lap.
template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  // Every stage starts empty, so the first lap of whoever fills them waits for nothing.
  ARCWELD_DEVICE static RingCursor of_producer() { return {.parity = 1}; }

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

// A stage is `full` when TMA's bytes have landed, from every block of the cluster. It is `empty` when every warp that
// reads it, in every block, has finished: the next multicast writes to all of them.
template <int kStages, int kClusterSize>
class Ring {
 public:
  using Cursor = RingCursor<kStages>;

  ARCWELD_DEVICE void init_barriers(int reading_warps, int arrivals_when_full = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(arrivals_when_full);
      empty_[stage].init(kClusterSize * reading_warps);
    }
  }

  // Waits until the producer may fill a stage. Gives the barrier on which those `bytes` are to land.
  ARCWELD_DEVICE gpu::Barrier& acquire(const Cursor& cursor, int bytes) {
    gpu::Barrier& full = full_[cursor.stage];
    empty_[cursor.stage].wait(cursor.parity);
    full.arrive_expecting(bytes);
    return full;
  }

  // For whoever fills it: a block must outlive the last arrivals at its barriers.
  ARCWELD_DEVICE void drain(Cursor cursor) {
    for (int stage = 0; stage < kStages; ++stage, cursor.advance()) empty_[cursor.stage].wait(cursor.parity);
  }

  ARCWELD_DEVICE void await_full(const Cursor& cursor) { full_[cursor.stage].wait(cursor.parity); }

  // For a whole warp.
  ARCWELD_DEVICE void release(int stage) {
    if (gpu::lane_index() >= kClusterSize) return;
    if constexpr (kClusterSize > 1) {
      empty_[stage].arrive_at(gpu::lane_index());
    } else {
      empty_[stage].arrive();
    }
  }

 protected:
  gpu::Barrier full_[kStages];
  gpu::Barrier empty_[kStages];
};

}  // namespace arcweld::gemm::sm90
