// Deals jobs to the clusters of a persistent kernel as they become free.
//
// SMs differ a little in speed. With fixed shares they drift apart over a long kernel, until clusters that need the
// same operand no longer meet in L2.
#pragma once

#include "gemm/sm90/ring.cuh"
#include "gemm/sm90/roles.cuh"

namespace arcweld::gemm::sm90 {

// One dispatcher thread in a cluster's first block posts job numbers to a ring that each block has a copy of. A slot is
// `posted` when its number has landed, and `taken` (in the first block) when `kReaders` in each block have read it.
template <int kReaders>
class JobQueue {
 public:
  ARCWELD_DEVICE void init_barriers() {
    for (int slot = 0; slot < kSlots; ++slot) {
      posted_[slot].init(1);
      taken_[slot].init(kWorkerClusterSize * kReaders);
    }
  }

  // Posts this cluster's jobs after its first, and then a number past the end. `claims` is 0 before and after a kernel.
  template <class Scheduler>
  ARCWELD_DEVICE void dispatch(const Scheduler& scheduler, unsigned* claims) {
    if (gpu::rank_in_cluster() != 0) return;
    const int jobs = scheduler.resolve().count();
    Cursor cursor = Cursor::of_producer();
    for (int job = worker_index(), round = 1; job < jobs; ++round, cursor.advance()) {
      taken_[cursor.stage].wait(cursor.parity);
      // Jobs that are wanted at once are dealt in turn, or the first cluster to start could claim several.
      // Each later job, and each of the last fixed round, leads to one claim. So the very last claim wraps to 0.
      const int last_claim = jobs - kSlots * worker_count() - 1;
      job = round <= kSlots ? job + worker_count()
                            : (kSlots + 1) * worker_count() + static_cast<int>(atomicInc(claims, last_claim));
      for (int rank = 0; rank < kWorkerClusterSize; ++rank) posted_[cursor.stage].send(rank, &jobs_[cursor.stage], job);
    }
    // The block must outlive the arrivals for the last real job.
    taken_[cursor.stage].wait(cursor.parity);
  }

  // Calls `visit(job)` for each of this cluster's jobs. A reader is a whole warp, or else one thread.
  template <bool kWholeWarp, class Visit>
  ARCWELD_DEVICE void for_each_job(int jobs, const Visit& visit) {
    Cursor cursor;
    for (int job = worker_index(); job < jobs; cursor.advance()) {
      visit(job);
      posted_[cursor.stage].wait(cursor.parity);
      job = jobs_[cursor.stage];
      if constexpr (kWholeWarp) job = __shfl_sync(gpu::kAllLanes, job, 0);
      if (job < jobs && (!kWholeWarp || gpu::lane_index() == 0)) taken_[cursor.stage].arrive_at(0);
    }
  }

 private:
  static constexpr int kSlots = 2;
  using Cursor = RingCursor<kSlots>;

  gpu::Barrier posted_[kSlots];
  gpu::Barrier taken_[kSlots];
  int jobs_[kSlots];
};

}  // namespace arcweld::gemm::sm90
