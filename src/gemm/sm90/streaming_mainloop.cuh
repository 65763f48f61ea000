// Hopper's mainloop for GEMMs of few rows, whose time is that of reading B.
//
// A block owns one chain of 64x192 tiles, and two blocks fit on an SM. So the chains all run at once, and share the
// memory's bandwidth evenly. One warpgroup multiplies, and a thread of a fifth warp loads.
//
// Its chains and its wgmmas are `PingPongMainloop`'s, so a row gets the same bits from either.
#pragma once

#include "gemm/sm90/mainloop.cuh"

namespace arcweld::gemm {
namespace sm90 {

template <class Mainloop, class Problem, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(Mainloop::kThreads, Mainloop::kBlocksPerSm)
    streaming_gemm_kernel(const __grid_constant__ TensorMaps<Problem> maps, const __grid_constant__ Scheduler scheduler,
                          const __grid_constant__ Epilogue epilogue) {
  using Pipe = Mainloop::template Pipe<Problem>;
  constexpr int kChainsPerJob = Mainloop::kInterleave;
  auto& pipeline = gpu::dynamic_shared<Pipe>();
  if (gpu::thread_index() == 0) {
    maps.prefetch_maps();
    pipeline.init_barriers(kWarpsPerWarpgroup);
    gpu::publish_shared_to_tma();
  }
  __syncthreads();
  gpu::await_previous_kernel();

  const auto jobs = scheduler.resolve();
  const int job = gpu::block_index() / kChainsPerJob;
  if (job >= jobs.count()) return;
  const auto for_each_tile = [&](const auto& visit) {
    jobs.for_each_tile(job, [&](const Tile& tile) {
      if (tile.chain % kChainsPerJob == gpu::block_index() % kChainsPerJob) visit(tile);
    });
  };

  if (gpu::uniform_warp_index() < kWarpsPerWarpgroup) {
    typename Pipe::Cursor cursor;
    typename Epilogue::Carry carry;
    for_each_tile([&](const Tile& tile) {
      Accumulator<1, Mainloop::kTileN> acc;
      pipeline.multiply(acc, Pipe::steps(tile), 0, cursor, NoChore{}, [] {});
      epilogue(tile, acc, carry);
      __syncwarp();
    });
  } else if (gpu::elect_one()) {
    auto cursor = Pipe::Cursor::of_producer();
    for_each_tile([&](const Tile& tile) { pipeline.load(maps, tile, cursor); });
  }
}

}  // namespace sm90

struct StreamingMainloop {
  static constexpr int kTileM = 64;
  static constexpr int kTileN = PingPongMainloop::kTileN;
  static constexpr int kInterleave = PingPongMainloop::kInterleave;
  static constexpr int kThreads = gpu::kWarpgroupSize + gpu::kWarpSize;
  static constexpr int kBlocksPerSm = 2;

  template <class Problem>
  using Pipe = sm90::Pipeline<Problem, kTileM, kTileN, 1, bytes_left(kHopperSmBytes, kBlocksPerSm, 0)>;

  // No matrix is empty, and each has contiguous rows that start on 16 bytes.
  template <class Problem, SchedulerFor<StreamingMainloop> Scheduler, TileEpilogue Epilogue>
    requires OutputIsOneOf<Epilogue, Output::kNone>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const Problem& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    const gpu::Grid grid{
        .blocks = scheduler.most_jobs() * kInterleave, .threads = kThreads, .shared_bytes = sizeof(Pipe<Problem>)};
    stream.launch(sm90::streaming_gemm_kernel<StreamingMainloop, Problem, Scheduler, Epilogue>, grid,
                  Pipe<Problem>::map_operands(problem), scheduler, epilogue);
  }
};

}  // namespace arcweld::gemm
