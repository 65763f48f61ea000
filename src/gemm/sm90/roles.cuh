// Warp specialisation. A block's first warpgroup has its producer thread, which loads, and its dispatcher thread, which
// claims jobs. Its last two warps may be gatherers, which load the rows that TMA can't. The other warpgroups are
// consumers: they multiply, and run the epilogue.
#pragma once

#include "cuda/ptx_sm90.cuh"

namespace arcweld::gemm::sm90 {

using gpu::kWarpsPerWarpgroup;

// A persistent kernel's worker is a cluster of such blocks.
inline constexpr int kWorkerClusterSize = 2;
inline constexpr int kConsumers = 2;
inline constexpr int kGatherWarps = 2;
inline constexpr int kThreads = (1 + kConsumers) * gpu::kWarpgroupSize;

// A thread starts with 168 registers, and the first warpgroup gives up what the consumers take.
template <class Block>
inline constexpr int kConsumerRegisters = Block::kGathers ? 216 : 232;
template <class Block>
inline constexpr int kProducerRegisters = 168 - kConsumers * (kConsumerRegisters<Block> - 168);

ARCWELD_DEVICE int worker_index() { return gpu::block_index() / kWorkerClusterSize; }
ARCWELD_DEVICE int worker_count() { return gpu::block_count() / kWorkerClusterSize; }

// Where a warp stands among the consumers'.
struct ConsumerWarp {
  int consumer;
  int index;
};

// The body of a kernel. `Block` is its shared memory, with a function for each role. One that isn't persistent has a
// single job, and needs neither a dispatcher nor more registers.
template <class Block, class Operands, class Scheduler, class Epilogue>
ARCWELD_DEVICE void run_block(const Operands& operands, const Scheduler& scheduler, const Epilogue& epilogue,
                              [[maybe_unused]] unsigned* job_claims) {
  static_assert(!Block::kIsPersistent || Block::kClusterSize == kWorkerClusterSize);
  auto& block = gpu::dynamic_shared<Block>();
  if (gpu::thread_index() == 0) {
    operands.prefetch_maps();
    block.init_barriers();
  }
  if constexpr (Block::kClusterSize > 1) {
    gpu::publish_barriers_to_cluster();
  } else {
    gpu::publish_shared_to_tma();
    __syncthreads();
  }
  gpu::await_previous_kernel();  // PDL: all above overlaps the kernel ahead.

  const int warp = gpu::uniform_warp_index();
  if (warp < kWarpsPerWarpgroup) {
    if constexpr (Block::kIsPersistent) gpu::shrink_registers<kProducerRegisters<Block>>();
    if (warp == 0 && gpu::elect_one()) block.produce(operands, scheduler);
    if constexpr (Block::kIsPersistent) {
      if (warp == 1 && gpu::elect_one()) block.queue().dispatch(scheduler, job_claims);
    }
    if constexpr (Block::kGathers) {
      constexpr int kFirst = kWarpsPerWarpgroup - kGatherWarps;
      if (warp >= kFirst) block.gather(warp - kFirst, operands, scheduler);
    }
  } else {
    if constexpr (Block::kIsPersistent) gpu::grow_registers<kConsumerRegisters<Block>>();
    block.consume(ConsumerWarp{warp / kWarpsPerWarpgroup - 1, warp - kWarpsPerWarpgroup}, operands, scheduler,
                  epilogue);
  }
}

}  // namespace arcweld::gemm::sm90
