// Hopper's main loop: persistent and warp-specialised, on TMA and wgmma, for 16-bit operands.
//
// A worker is a cluster of two blocks, one on each of two SMs. It owns 256 rows of a tile, and each block 128 of them.
// A block loads its own rows of A, and half of B for both blocks.
//
// In a block, one producer thread fills a ring of stages and two consumer warpgroups empty it. A stage is `full` when
// TMA's bytes have landed, from both blocks. It is `empty` when every warp that reads it, in both blocks, has finished:
// the next load writes to both. All of them walk the same tiles, in the jobs that a dispatcher thread claims.
#pragma once

#include <algorithm>

#include "gemm/sm90_job_queue.cuh"
#include "gemm/sm90_stages.cuh"
#include "gemm/sm90_store.cuh"

namespace arcweld::gemm {
namespace sm90 {

inline constexpr int kBlockRows = 128;
inline constexpr int kConsumers = 2;
inline constexpr int kWarpsPerConsumer = gpu::kWarpgroupSize / gpu::kWarpSize;
inline constexpr int kThreads = (1 + kConsumers) * gpu::kWarpgroupSize;
inline constexpr int kProducerRegisters = 24;
inline constexpr int kConsumerRegisters = 240;

struct TensorMaps {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap out;
};

template <class Loop, class Product>
class Block {
 public:
  using StageA = OperandStage<kBlockRows, Product::kMajorA, 1>;
  using StageB = OperandStage<Loop::kCols, Product::kMajorB, kClusterBlocks>;
  using Staging = WarpStaging<Loop::kStagingBoxes>;

  ARCWELD_DEVICE void init_barriers() {
    for (int stage = 0; stage < Loop::kStages; ++stage) {
      full_[stage].init(1);
      empty_[stage].init(kClusterBlocks * kWarpsPerConsumer * (kTakesTurns ? 1 : kConsumers));
    }
    queue_.init_barriers();
  }

  template <class Scheduler>
  ARCWELD_DEVICE void dispatch(const Scheduler& scheduler, unsigned* job_claims) {
    if (gpu::rank_in_cluster() == 0) queue_.dispatch(scheduler.resolve().count(), job_claims);
  }

  template <class Scheduler>
  ARCWELD_DEVICE void produce(const TensorMaps& maps, const Scheduler& scheduler) {
    Cursor cursor{.parity = 1};  // Every stage starts empty.
    for_each_tile<false>(scheduler, [&](const Tile& tile) {
      for (int depth = first_depth(tile); depth < tile.depth; depth += kStepDepth, cursor.advance()) {
        gpu::Barrier& full = full_[cursor.stage];
        empty_[cursor.stage].wait(cursor.parity);
        full.arrive_expecting(sizeof(StageA) + sizeof(StageB));
        a_[cursor.stage].load(maps.a, tile.row, depth, 0, full);
        b_[cursor.stage].load(maps.b, tile.col, depth, gpu::rank_in_cluster(), full);
      }
    });
    // The block must outlive the other's last arrivals at its barriers.
    for (int stage = 0; stage < Loop::kStages; ++stage, cursor.advance()) empty_[cursor.stage].wait(cursor.parity);
  }

  template <class Scheduler, class Epilogue>
  ARCWELD_DEVICE void consume(int consumer, const TensorMaps& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    const int first_row = kTakesTurns ? 0 : consumer * Sums::kStripRows;
    Cursor cursor;
    int owner = 0;
    typename Epilogue::Carry carries[Sums::kOwnRows];
    for_each_tile<true>(scheduler, [&](Tile tile) {
      const int steps = ceil_div(tile.depth - first_depth(tile), kStepDepth);
      if (kTakesTurns && owner != consumer) {
        // Besides ordering the products, this keeps us from running a lap ahead, where a parity would mislead.
        gpu::named_sync<kTurnThreads>(kFirstTurnBarrier + owner);
        cursor.skip(steps);
      } else {
        tile.row += first_row;
        Sums sums;
        multiply(sums, steps, first_row, consumer, cursor);
        epilogue(tile, sums, carries);
        if constexpr (Epilogue::kStoresTile) {
          Staging& staging = staging_[consumer][gpu::warp_index_in_group()];
          staging.template store<typename Product::Element>(maps.out, tile, sums);
        }
        __syncwarp();
      }
      owner ^= 1;
    });
    if constexpr (Epilogue::kStoresTile) Staging::drain();
  }

 private:
  static constexpr bool kTakesTurns = Loop::kInterleave == kConsumers;
  static constexpr int kTurnThreads = kConsumers * gpu::kWarpgroupSize;
  static constexpr int kFirstTurnBarrier = 1;
  using Sums = Fragment<kTakesTurns ? 2 : 1, Loop::kCols>;
  using Cursor = RingCursor<Loop::kStages>;

  // An empty sum takes one step outside the operands, where TMA reads zeros. Clearing the sums on a branch instead
  // makes the compiler keep two sets of them.
  ARCWELD_DEVICE static int first_depth(const Tile& tile) { return tile.depth == 0 ? -kStepDepth : 0; }

  template <bool kWholeWarp, class Scheduler, class Visit>
  ARCWELD_DEVICE void for_each_tile(const Scheduler& scheduler, const Visit& visit) {
    const auto jobs = scheduler.resolve();
    queue_.template for_each_job<kWholeWarp>(jobs.count(), [&](int job) {
      jobs.for_each_tile(job, [&](Tile tile) {
        tile.row += gpu::rank_in_cluster() * kBlockRows;
        visit(tile);
      });
    });
  }

  // Keeps one stage's wgmmas in flight while it waits for the next stage.
  ARCWELD_DEVICE void multiply(Sums& sums, int steps, int first_row, int consumer, Cursor& cursor) {
    int previous = issue_step<false>(sums, first_row, cursor);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int current = issue_step<true>(sums, first_row, cursor);
      gpu::wgmma_await<1>();
      release(previous);
      previous = current;
    }
    if constexpr (kTakesTurns) gpu::named_arrive<kTurnThreads>(kFirstTurnBarrier + consumer);
    gpu::wgmma_await<0>();
#pragma unroll
    for (auto& strip : sums.strips) gpu::pin_registers(strip);
    release(previous);
  }

  // Starts the wgmmas of the next stage, and returns that stage.
  template <bool kAccumulate>
  ARCWELD_DEVICE int issue_step(Sums& sums, int first_row, Cursor& cursor) {
    const int stage = cursor.stage;
    full_[stage].wait(cursor.parity);
    const uint64_t a = StageA::advance(a_[stage].descriptor(), first_row, 0);
    const uint64_t b = b_[stage].descriptor();
    gpu::wgmma_begin();
#pragma unroll
    for (int depth = 0; depth < kStepDepth; depth += kWgmmaDepth) {
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        gpu::wgmma<typename Product::Element, StageA::kTransposed, StageB::kTransposed>(
            sums.strips[strip], StageA::advance(a, strip * Sums::kStripRows, depth), StageB::advance(b, 0, depth),
            kAccumulate || depth > 0);
      }
    }
    gpu::wgmma_commit();
    cursor.advance();
    return stage;
  }

  ARCWELD_DEVICE void release(int stage) {
    if (gpu::lane_index() < kClusterBlocks) empty_[stage].arrive_at(gpu::lane_index());
  }

  StageA a_[Loop::kStages];
  StageB b_[Loop::kStages];
  Staging staging_[kConsumers][kWarpsPerConsumer];
  gpu::Barrier full_[Loop::kStages];
  gpu::Barrier empty_[Loop::kStages];
  JobQueue<1 + kConsumers * kWarpsPerConsumer> queue_;
};

template <class Loop, class Product, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kClusterBlocks)
    product_kernel(const __grid_constant__ TensorMaps maps, const __grid_constant__ Scheduler scheduler,
                   const __grid_constant__ Epilogue epilogue, unsigned* job_claims) {
  auto& block = gpu::dynamic_shared<Block<Loop, Product>>();
  if (gpu::thread_index() == 0) {
    gpu::prefetch_tensor_map(maps.a);
    gpu::prefetch_tensor_map(maps.b);
    block.init_barriers();
  }
  gpu::publish_barriers_to_cluster();
  gpu::await_previous_kernel();

  // The shuffle tells the compiler that a warp agrees on this, so what follows from it can use uniform registers.
  const int warp = __shfl_sync(gpu::kAllLanes, gpu::warp_index(), 0);
  if (warp < kWarpsPerConsumer) {
    gpu::shrink_registers<kProducerRegisters>();
    if (warp == 0 && gpu::elect_one()) block.produce(maps, scheduler);
    if (warp == 1 && gpu::elect_one()) block.dispatch(scheduler, job_claims);
  } else {
    gpu::grow_registers<kConsumerRegisters>();
    block.consume(warp / kWarpsPerConsumer - 1, maps, scheduler, epilogue);
  }
}

template <int kColCount, int kStageCount, int kStagingBoxCount, int kInterleaveCount>
struct Loop {
  static constexpr int kRows = kClusterBlocks * kBlockRows;
  static constexpr int kCols = kColCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kStagingBoxes = kStagingBoxCount;
  static constexpr int kInterleave = kInterleaveCount;

  // How many run at once.
  static int workers(Device device) { return gpu::multiprocessor_count(device) / kClusterBlocks; }

  // No matrix is empty, and each has contiguous rows that start on 16 bytes. `job_claims` is a word of device
  // memory that holds 0, and will again afterwards.
  template <class Product, class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* job_claims, const Product& product,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    using Storage = Block<Loop, Product>;
    const TensorMaps maps{.a = Storage::StageA::tensor_map(product.a),
                          .b = Storage::StageB::tensor_map(product.b),
                          .out = Epilogue::kStoresTile ? Storage::Staging::tensor_map(product.out) : CUtensorMap{}};
    const int64_t clusters = std::min<int64_t>(workers(stream.device()), scheduler.most_jobs());
    stream.launch(product_kernel<Loop, Product, Scheduler, Epilogue>,
                  {.blocks = clusters * kClusterBlocks, .threads = kThreads, .shared_bytes = sizeof(Storage)}, maps,
                  scheduler, epilogue, job_claims);
  }
};

}  // namespace sm90

// The consumers split each 128x256 tile by rows. It moves the fewest bytes, but the tensor cores idle in the epilogue.
using CooperativeLoop = sm90::Loop<256, 4, 2, 1>;

// The consumers take whole 128x192 tiles in turn, so that one's epilogue runs during the other's products.
using PingPongLoop = sm90::Loop<192, 5, 1, 2>;

}  // namespace arcweld::gemm
