// Starts the jobs of a wave together.
//
// Deep tiles share their operands through L2 only while they are at about the same k. Tiles of one size stay so by
// themselves. Tiles of several sizes drift further apart with each wave, until each reads all its operands from memory.
#pragma once

#include <cuda/atomic>

#include "gemm/sm90/roles.cuh"

namespace arcweld::gemm::sm90 {

// A producer thread's part. It never waits for long, so no result depends on it, nor on all blocks being resident.
class Lockstep {
 public:
  // `finished` counts the jobs that blocks have loaded, from 0. If it is null, nobody waits.
  ARCWELD_DEVICE explicit Lockstep(unsigned* finished) : finished_(finished) {}

  ARCWELD_DEVICE void await_wave(int job) {
    if (finished_ == nullptr) return;
    const unsigned earlier = job * kWorkerClusterSize / gpu::block_count() * gpu::block_count();
    const unsigned arrived = cycles();
    const unsigned patience = (arrived - started_) / 4;  // Of the last job's time.
    while (counter().load(::cuda::memory_order_relaxed) < earlier && cycles() - arrived < patience) {
    }
    started_ = cycles();
  }

  ARCWELD_DEVICE void finish_job() const {
    if (finished_ != nullptr) counter().fetch_add(1, ::cuda::memory_order_relaxed);
  }

 private:
  ARCWELD_DEVICE static unsigned cycles() { return static_cast<unsigned>(clock64()); }

  [[nodiscard]] ARCWELD_DEVICE ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device> counter() const {
    return ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device>(*finished_);
  }

  unsigned* finished_;
  unsigned started_ = 0;
};

}  // namespace arcweld::gemm::sm90
