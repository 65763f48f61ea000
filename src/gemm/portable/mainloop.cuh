// The portable mainloop, for sm_80 and later: cp.async and mma.sync. It takes any strides.
//
// A worker is one block of four warps, and owns a 128x128 tile. All threads fill a ring of stages, and each warp sums
// two strips of 16 whole rows, so that epilogues see the same accumulators as on Hopper.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/epilogues/epilogue.cuh"
#include "gemm/portable/mma.cuh"
#include "gemm/portable/store.cuh"
#include "gemm/problems.cuh"
#include "gemm/schedulers/scheduler.cuh"

namespace arcweld::gemm {
namespace portable {

template <class Mma, class Problem, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gemm_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Scheduler scheduler,
                const __grid_constant__ Epilogue epilogue) {
  gpu::await_previous_kernel();
  const auto jobs = scheduler.resolve();
  if (gpu::block_index() >= jobs.count()) return;
  typename Epilogue::Carry carry;
  jobs.for_each_tile(gpu::block_index(), [&](const Tile& tile) {
    Acc acc;
    Mma::sum(problem, tile, acc);
    epilogue(tile, acc, carry);
    if constexpr (kHasOutput<Epilogue> && Problem::kIsTransposed) {
      store_transposed(of_group(problem.out, tile.group), tile, acc);
    } else if constexpr (kHasOutput<Epilogue>) {
      store(of_group(problem.out, tile.group), tile, acc);
    }
  });
}

// `Mma` sums a tile: `WarpMma`, or Hopper's for floats.
template <class Mma>
struct Mainloop {
  static constexpr int kTileM = kTileSize;
  static constexpr int kTileN = kTileSize;
  static constexpr int kInterleave = 1;

  // How many run at once, where shared memory allows two on an SM.
  static int workers(Device device) { return kBlocksPerSm * gpu::multiprocessor_count(device); }

  // Each block has one job, so the hardware deals them out.
  template <class Problem, SchedulerFor<Mainloop> Scheduler, TileEpilogue Epilogue>
    requires OutputIsOneOf<Epilogue, Output::kNone, Output::kTile>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const Problem& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    stream.launch(gemm_kernel<Mma, Problem, Scheduler, Epilogue>,
                  {.blocks = scheduler.most_jobs(),
                   .threads = kThreads,
                   .shared_bytes = sizeof(typename Mma::template Shared<Problem>)},
                  problem, scheduler, epilogue);
  }
};

}  // namespace portable

using PortableMainloop = portable::Mainloop<portable::WarpMma>;

}  // namespace arcweld::gemm
