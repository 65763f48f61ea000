// A ring whose stages are partly filled by the gatherers' cp.async.
//
// wgmma reads as TMA does, so a proxy fence must come between. That waits for all of a thread's own accesses, which
// would stall a gatherer or a consumer. So the producer runs it, one stage behind its own loads: it waits until that
// stage is `gathered`, and then arrives a second time at `full`.
#pragma once

#include "gemm/sm90/ring.cuh"
#include "gemm/sm90/roles.cuh"

namespace arcweld::gemm::sm90 {

template <int kStages, int kClusterSize>
class GatheringRing : public Ring<kStages, kClusterSize> {
  static_assert(kStages >= 3, "A consumer holds two stages, and one is yet to be published.");

 public:
  using Cursor = RingCursor<kStages>;

  ARCWELD_DEVICE void init_barriers(int reading_warps) {
    Ring<kStages, kClusterSize>::init_barriers(reading_warps, 2);
    for (gpu::Barrier& barrier : gathered_) barrier.init(kGatherWarps * gpu::kWarpSize);
    has_previous_ = false;
  }

  // For every gatherer thread, which calls `copy()` once it may.
  template <class Copy>
  ARCWELD_DEVICE void gather(const Cursor& cursor, const Copy& copy) {
    this->empty_[cursor.stage].wait(cursor.parity);
    copy();
    gathered_[cursor.stage].arrive_after_copies();
  }

  // For the producer, after each stage's loads, and once more at the end.
  ARCWELD_DEVICE void publish_previous(const Cursor& cursor) {
    if (!has_previous_) {
      has_previous_ = true;
      return;
    }
    // A producer's parity is that of the lap before its own.
    const bool starts_lap = cursor.stage == 0;
    const int stage = (starts_lap ? kStages : cursor.stage) - 1;
    gathered_[stage].wait(starts_lap ? cursor.parity : cursor.parity ^ 1U);
    gpu::publish_shared_to_tma();
    this->full_[stage].arrive();
  }

 private:
  gpu::Barrier gathered_[kStages];
  bool has_previous_;  // The producer's alone.
};

}  // namespace arcweld::gemm::sm90
