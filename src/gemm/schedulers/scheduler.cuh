// A scheduler cuts a GEMM into jobs of one or more tiles, which workers take in order.
#pragma once

#include <concepts>

#include "cuda/thread.cuh"
#include "gemm/tile/tile.cuh"

namespace arcweld::gemm {

// A size that only the device may know. Operands hold zeros from a device-side K up to the next multiple of kGranuleK,
// or end there.
struct Extent {
  int bound;
  const int* on_device = nullptr;

  [[nodiscard]] ARCWELD_DEVICE int get() const { return on_device == nullptr ? bound : *on_device; }
};

// A variable, for the reason that `kIsCallable` gives.
template <class Jobs>
inline constexpr bool kHasTiles =
    requires(const Jobs jobs, int job, void (*visit)(const Tile&)) { jobs.for_each_tile(job, visit); };

template <class Scheduler, class Mainloop>
concept SchedulerFor = requires(const Scheduler scheduler) {
  requires std::same_as<typename Scheduler::TiledFor, Mainloop>;
  // On the host, a bound.
  { scheduler.most_jobs() } -> std::same_as<int64_t>;
  // On the device, where `resolve` reads the sizes.
  { scheduler.resolve().count() } -> std::same_as<int>;
  requires kHasTiles<decltype(scheduler.resolve())>;
};

// A hint, which no result depends on: sm90/lockstep.cuh.
template <class Scheduler>
concept MayAskForLockstep = std::same_as<decltype(Scheduler::finished_jobs), unsigned*>;

}  // namespace arcweld::gemm
