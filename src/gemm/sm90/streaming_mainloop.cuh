// Hopper's loop for products of few rows, whose time is that of reading B.
//
// A block owns one chain of 64x192 tiles, and two blocks fit on an SM. So the chains all run at once, and share the
// memory's bandwidth evenly. One warpgroup multiplies, and a thread of a fifth warp loads.
//
// Its chains and its wgmmas are `PingPongMainloop`'s, so a row gets the same bits from either.
#pragma once

#include "gemm/sm90/mainloop.cuh"

namespace arcweld::gemm {

struct StreamingMainloop {
  static constexpr int kTileM = 64;
  static constexpr int kTileN = PingPongMainloop::kTileN;
  static constexpr int kInterleave = PingPongMainloop::kInterleave;
  static constexpr int kStages = 3;
  static constexpr int kThreads = gpu::kWarpgroupSize + gpu::kWarpSize;

  template <class Problem>
  using Pipeline = sm90::Pipeline<Problem, kTileM, kTileN, kStages, 1>;

  // No matrix is empty, and each has contiguous rows that start on 16 bytes.
  template <class Problem, class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* job_claims, const Problem& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue);
};

namespace sm90 {

template <class Problem, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(StreamingMainloop::kThreads, 2)
    streaming_gemm_kernel(const __grid_constant__ TensorMaps<Problem> maps, const __grid_constant__ Scheduler scheduler,
                          const __grid_constant__ Epilogue epilogue) {
  using Stages = StreamingMainloop::Pipeline<Problem>;
  constexpr int kChainsPerJob = StreamingMainloop::kInterleave;
  auto& stages = gpu::dynamic_shared<Stages>();
  if (gpu::thread_index() == 0) {
    maps.a.prefetch();
    maps.b.prefetch();
    stages.init_barriers(kWarpsPerConsumer);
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

  if (gpu::uniform_warp_index() < kWarpsPerConsumer) {
    typename Stages::Cursor cursor;
    typename Epilogue::Carry carry;
    for_each_tile([&](const Tile& tile) {
      Accumulator<1, StreamingMainloop::kTileN> acc;
      stages.multiply(acc, Stages::steps(tile), 0, cursor, NoChore{}, [] {});
      epilogue(tile, acc, carry);
      __syncwarp();
    });
  } else if (gpu::elect_one()) {
    auto cursor = Stages::kProducerStart;
    for_each_tile([&](const Tile& tile) { stages.load(maps, tile, cursor); });
  }
}

}  // namespace sm90

template <class Problem, class Scheduler, class Epilogue>
void StreamingMainloop::launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const Problem& problem,
                               const Scheduler& scheduler, const Epilogue& epilogue) {
  static_assert(!Epilogue::kStoresTile);
  using Stages = Pipeline<Problem>;
  const sm90::TensorMaps<Problem> maps{Stages::StageA::map(problem.a), Stages::StageB::map(problem.b), {}};
  stream.launch(sm90::streaming_gemm_kernel<Problem, Scheduler, Epilogue>,
                {.blocks = scheduler.most_jobs() * kInterleave, .threads = kThreads, .shared_bytes = sizeof(Stages)},
                maps, scheduler, epilogue);
}

}  // namespace arcweld::gemm
