// Hopper's mainloop: persistent and warp-specialised, on TMA and wgmma, for 16-bit operands.
//
// A worker is a cluster of two blocks, one on each of two SMs. It owns 256 rows of a tile, and each block 128 of them.
// A block loads its own rows of A, and half of B for both blocks.
//
// In a block, one producer thread fills a pipeline and two consumer warpgroups empty it. All of them walk the same
// tiles, in the jobs that a dispatcher thread claims.
#pragma once

#include <algorithm>

#include "gemm/sm90/deferred_store.cuh"
#include "gemm/sm90/job_queue.cuh"
#include "gemm/sm90/lockstep.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace arcweld::gemm {
namespace sm90 {

inline constexpr int kBlockRows = 128;
inline constexpr int kThreads = (1 + kConsumers) * gpu::kWarpgroupSize;
// A thread starts with 168 registers, and the producers give up what the consumers take.
inline constexpr int kConsumerRegisters = 232;
inline constexpr int kProducerRegisters = 168 - kConsumers * (kConsumerRegisters - 168);

template <class Mainloop, class Problem>
class Block {
 public:
  using Stages = Pipeline<Problem, kBlockRows, Mainloop::kTileN, Mainloop::kStages, kClusterSize>;
  static constexpr bool kTakesTurns = Mainloop::kInterleave == kConsumers;
  using Staging = std::conditional_t<kTakesTurns, WarpStaging, ConsumerStaging>;

  ARCWELD_DEVICE void init_barriers() {
    stages_.init_barriers(kWarpsPerConsumer * (kTakesTurns ? 1 : kConsumers));
    queue_.init_barriers();
  }

  template <class Scheduler>
  ARCWELD_DEVICE void dispatch(const Scheduler& scheduler, unsigned* job_claims) {
    if (gpu::rank_in_cluster() == 0) queue_.dispatch(scheduler.resolve().count(), job_claims);
  }

  template <class Scheduler>
  ARCWELD_DEVICE void produce(const TensorMaps<Problem>& maps, const Scheduler& scheduler) {
    Cursor cursor = Stages::kProducerStart;
    const auto jobs = scheduler.resolve();
    Lockstep lockstep(nullptr);
    if constexpr (requires { scheduler.finished_jobs; }) lockstep = Lockstep(scheduler.finished_jobs);
    queue_.template for_each_job<false>(jobs.count(), [&](int job) {
      lockstep.await_wave(job);
      jobs.for_each_tile(job, [&](const Tile& tile) { stages_.load(maps, own_part(tile), cursor); });
      lockstep.finish_job();
    });
    stages_.drain(cursor);
  }

  // The consumers own the tiles in turn. A turn is one tile, or all of a chain that has a job to itself.
  template <class Scheduler, class Epilogue>
    requires kTakesTurns
  ARCWELD_DEVICE void consume(int consumer, const TensorMaps<Problem>& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    static_assert(!Problem::kIsTransposed);
    constexpr int kTurnThreads = kConsumers * gpu::kWarpgroupSize;
    constexpr int kFirstTurnBarrier = 1;
    Cursor cursor;
    int owner = 0;
    typename Epilogue::Carry carry;
    for_each_tile(scheduler, [&](const Tile& tile) {
      const int steps = Stages::steps(tile);
      const bool is_own = owner == consumer;
      if (!tile.keeps_turn) owner ^= 1;
      if (!is_own) {
        // Besides ordering the products, this keeps us from running a lap ahead, where a parity would mislead.
        if (!tile.keeps_turn) gpu::named_sync<kTurnThreads>(kFirstTurnBarrier + (consumer ^ 1));
        cursor.skip(steps);
      } else {
        Accumulator<2, Mainloop::kTileN> acc;
        stages_.multiply(acc, steps, 0, cursor, NoChore{}, [&] {
          if (!tile.keeps_turn) gpu::named_arrive<kTurnThreads>(kFirstTurnBarrier + consumer);
        });
        epilogue(tile, acc, carry);
        if constexpr (Epilogue::kStoresTile)
          staging_.template store<typename Problem::Result>(consumer, maps.out, tile, acc);
        __syncwarp();
      }
    });
    if constexpr (Epilogue::kStoresTile) Staging::drain();
  }

  // Each consumer owns one strip of every tile.
  template <class Scheduler, class Epilogue>
    requires(!kTakesTurns)
  ARCWELD_DEVICE void consume(int consumer, const TensorMaps<Problem>& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    const int first_row = consumer * kBlockRows / kConsumers;
    Cursor cursor;
    typename Epilogue::Carry carry;
    DeferredStore<Problem, Mainloop::kTileN, Epilogue> store(staging_, consumer, maps.out, epilogue);
    for_each_tile(scheduler, [&](Tile tile) __attribute__((always_inline)) {
      tile.row += first_row;
      with_narrowest_accumulator<Mainloop::kTileN>(tile, [&](auto& acc) __attribute__((always_inline)) {
        stages_.multiply(acc, Stages::steps(tile), first_row, cursor, store, [] {});
        epilogue(tile, acc, carry);
        if constexpr (Epilogue::kStoresTile) store.hold(tile, acc.strips[0]);
      });
      __syncwarp();
    });
    if constexpr (Epilogue::kStoresTile) store.finish();
  }

 private:
  using Cursor = Stages::Cursor;

  // A wgmma's width is part of the instruction, so each width has a loop and sums of its own. If widths share sums, the
  // compiler waits for each wgmma before it starts the next.
  template <int kWidth, class Compute>
  ARCWELD_DEVICE static void with_narrowest_accumulator(const Tile& tile, const Compute& compute) {
    if constexpr (constexpr int kNarrower = kWidth - kWidthGranule; Problem::kIsTransposed && kNarrower > 0) {
      if (tile.group.rows() <= kNarrower) return with_narrowest_accumulator<kNarrower>(tile, compute);
    }
    Accumulator<1, kWidth> acc;
    compute(acc);
  }

  ARCWELD_DEVICE static Tile own_part(Tile tile) {
    if (!tile.is_folded) tile.row += gpu::rank_in_cluster() * kBlockRows;
    return tile;
  }

  // For a whole warp. The compiler would leave a large epilogue out of line, and then wait for each wgmma.
  template <class Scheduler, class Visit>
  ARCWELD_DEVICE void for_each_tile(const Scheduler& scheduler, const Visit& visit) {
    const auto jobs = scheduler.resolve();
    queue_.template for_each_job<true>(jobs.count(), [&](int job) __attribute__((always_inline)) {
      jobs.for_each_tile(job, [&](const Tile& tile) __attribute__((always_inline)) { visit(own_part(tile)); });
    });
  }

  Stages stages_;
  Staging staging_;
  JobQueue<1 + kConsumers * kWarpsPerConsumer> queue_;
};

// Gives each warp its role in `Storage`, which is the block's shared memory.
template <class Storage, class Maps, class Scheduler, class Epilogue>
ARCWELD_DEVICE void run_block(const Maps& maps, const Scheduler& scheduler, const Epilogue& epilogue,
                              unsigned* job_claims) {
  auto& block = gpu::dynamic_shared<Storage>();
  if (gpu::thread_index() == 0) {
    maps.prefetch_operands();
    block.init_barriers();
  }
  gpu::publish_barriers_to_cluster();
  gpu::await_previous_kernel();

  const int warp = gpu::uniform_warp_index();
  if (warp < kWarpsPerConsumer) {
    gpu::shrink_registers<kProducerRegisters>();
    if (warp == 0 && gpu::elect_one()) block.produce(maps, scheduler);
    if (warp == 1 && gpu::elect_one()) block.dispatch(scheduler, job_claims);
  } else {
    gpu::grow_registers<kConsumerRegisters>();
    block.consume(warp / kWarpsPerConsumer - 1, maps, scheduler, epilogue);
  }
}

template <class Mainloop, class Problem, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kClusterSize)
    gemm_kernel(const __grid_constant__ TensorMaps<Problem> maps, const __grid_constant__ Scheduler scheduler,
                const __grid_constant__ Epilogue epilogue, unsigned* job_claims) {
  run_block<Block<Mainloop, Problem>>(maps, scheduler, epilogue, job_claims);
}

template <int kColCount, int kStageCount, int kInterleaveCount>
struct Mainloop {
  static constexpr int kTileM = kClusterSize * kBlockRows;
  static constexpr int kTileN = kColCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kInterleave = kInterleaveCount;

  // How many run at once.
  static int workers(Device device) { return gpu::multiprocessor_count(device) / kClusterSize; }

  // No matrix is empty, and each has contiguous rows that start on 16 bytes. `job_claims` is a word of device
  // memory that holds 0, and will again afterwards.
  template <class Problem, class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* job_claims, const Problem& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    using Storage = Block<Mainloop, Problem>;
    TensorMaps<Problem> maps{Storage::Stages::StageA::map(problem.a), Storage::Stages::StageB::map(problem.b), {}};
    if (stores_tile(epilogue)) maps.out = maps.out.of(problem.out, Storage::Staging::Box::kRows);
    const int64_t clusters = std::min<int64_t>(workers(stream.device()), scheduler.most_jobs());
    stream.launch(gemm_kernel<Mainloop, Problem, Scheduler, Epilogue>,
                  {.blocks = clusters * kClusterSize, .threads = kThreads, .shared_bytes = sizeof(Storage)}, maps,
                  scheduler, epilogue, job_claims);
  }
};

}  // namespace sm90

// The consumers split each 128x256 tile by rows. It moves the fewest bytes, and hides the store but not the epilogue.
using CooperativeMainloop = sm90::Mainloop<256, 4, 1>;

// The consumers take whole 128x192 tiles in turn, so that one's epilogue runs during the other's products.
using PingPongMainloop = sm90::Mainloop<192, 5, 2>;

}  // namespace arcweld::gemm
