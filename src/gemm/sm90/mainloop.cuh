// Hopper's mainloop: persistent and warp-specialised, on TMA and wgmma.
//
// A worker is a cluster of two blocks, one on each of two SMs. It owns 256 rows of a tile, and each block 128 of them.
// A block loads its own rows of A, and half of B for both blocks.
//
// In a block, one producer thread fills a pipeline and two consumer warpgroups empty it. All of them walk the same
// tiles, in the jobs that a dispatcher thread claims.
#pragma once

#include <algorithm>

#include "cuda/runtime.cuh"
#include "gemm/schedulers/scheduler.cuh"
#include "gemm/sm90/deferred_store.cuh"
#include "gemm/sm90/job_queue.cuh"
#include "gemm/sm90/lockstep.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace arcweld::gemm {
namespace sm90 {

inline constexpr int kBlockRows = 128;

// Its readers are the producer, the consumers' warps, and any gatherers'.
template <bool kGathers>
using PersistentQueue = JobQueue<1 + kConsumers * kWarpsPerWarpgroup + (kGathers ? kGatherWarps : 0)>;

// It gets the shared memory that the block's `Staging` and its queue leave.
template <class Problem, int kTileN, class Staging>
using PersistentPipeline = Pipeline<Problem, kBlockRows, kTileN, kWorkerClusterSize,
                                    bytes_left(kHopperSmBytes, 1, sizeof(Staging) + kTileAlignment)>;

// How many run at once.
inline int most_workers(Device device) { return gpu::multiprocessor_count(device) / kWorkerClusterSize; }

template <class Block>
gpu::Grid persistent_grid(Device device, int64_t jobs) {
  const int64_t workers = std::min<int64_t>(most_workers(device), jobs);
  return {.blocks = workers * kWorkerClusterSize, .threads = kThreads, .shared_bytes = sizeof(Block)};
}

template <class Mainloop, class Problem>
class Block {
 public:
  static constexpr bool kIsPersistent = true;
  static constexpr int kClusterSize = kWorkerClusterSize;
  static constexpr bool kTakesTurns = Mainloop::kTakesTurns;
  using Staging = std::conditional_t<kTakesTurns, WarpStaging, ConsumerStaging>;
  using Pipe = PersistentPipeline<Problem, Mainloop::kTileN, Staging>;
  static constexpr bool kGathers = Pipe::kGathers;

  ARCWELD_DEVICE void init_barriers() {
    pipeline_.init_barriers(kWarpsPerWarpgroup * (kTakesTurns ? 1 : kConsumers));
    queue_.init_barriers();
  }

  ARCWELD_DEVICE PersistentQueue<kGathers>& queue() { return queue_; }

  template <class Scheduler>
  ARCWELD_DEVICE void produce(const TensorMaps<Problem>& maps, const Scheduler& scheduler) {
    Cursor cursor = Cursor::of_producer();
    const auto jobs = scheduler.resolve();
    Lockstep lockstep(nullptr);
    if constexpr (MayAskForLockstep<Scheduler>) lockstep = Lockstep(scheduler.finished_jobs);
    queue_.template for_each_job<false>(jobs.count(), [&](int job) {
      lockstep.await_wave(job);
      jobs.for_each_tile(job, [&](const Tile& tile) { pipeline_.load(maps, own_part(tile), cursor); });
      lockstep.finish_job();
    });
    pipeline_.drain(cursor);
  }

  template <class Scheduler>
  ARCWELD_DEVICE void gather(int warp, const TensorMaps<Problem>& maps, const Scheduler& scheduler) {
    Cursor cursor = Cursor::of_producer();
    for_each_tile(scheduler, [&](const Tile& tile) { pipeline_.gather(warp, maps, tile, cursor); });
    pipeline_.drain_gathers(cursor);
  }

  // The consumers own the tiles in turn. A turn is one tile, or all of a chain that has a job to itself.
  template <class Scheduler, class Epilogue>
    requires kTakesTurns
  ARCWELD_DEVICE void consume(ConsumerWarp warp, const TensorMaps<Problem>& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    static_assert(!Problem::kIsTransposed);
    constexpr int kTurnThreads = kConsumers * gpu::kWarpgroupSize;
    constexpr int kFirstTurnBarrier = 1;
    const int consumer = warp.consumer;
    Cursor cursor;
    int owner = 0;
    typename Epilogue::Carry carry;
    for_each_tile(scheduler, [&](const Tile& tile) {
      const int steps = Pipe::steps(tile);
      const bool is_own = owner == consumer;
      if (!tile.keeps_turn) owner ^= 1;
      if (!is_own) {
        // Besides ordering the wgmmas, this keeps us from running a lap ahead, where a parity would mislead.
        if (!tile.keeps_turn) gpu::named_sync<kTurnThreads>(kFirstTurnBarrier + (consumer ^ 1));
        cursor.skip(steps);
      } else {
        Accumulator<2, Mainloop::kTileN> acc;
        pipeline_.multiply(acc, steps, 0, cursor, NoChore{}, [&] {
          if (!tile.keeps_turn) gpu::named_arrive<kTurnThreads>(kFirstTurnBarrier + consumer);
        });
        epilogue(tile, acc, carry);
        if constexpr (kHasOutput<Epilogue>)
          staging_.template store<typename Problem::Result>(consumer, maps.out, tile, acc);
        __syncwarp();
      }
    });
    if constexpr (kHasOutput<Epilogue>) Staging::drain();
  }

  // Each consumer owns one strip of every tile.
  template <class Scheduler, class Epilogue>
    requires(!kTakesTurns)
  ARCWELD_DEVICE void consume(ConsumerWarp warp, const TensorMaps<Problem>& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    const int first_row = warp.consumer * kBlockRows / kConsumers;
    Cursor cursor;
    typename Epilogue::Carry carry;
    DeferredStore<Problem, Mainloop::kTileN, Epilogue> store(staging_, warp.consumer, maps.out, epilogue);
    for_each_tile(scheduler, [&](Tile tile) __attribute__((always_inline)) {
      tile.row += first_row;
      with_narrowest_accumulator<Mainloop::kTileN>(tile, [&](auto& acc) __attribute__((always_inline)) {
        pipeline_.multiply(acc, Pipe::steps(tile), first_row, cursor, store, [] {});
        epilogue(tile, acc, carry);
        if constexpr (kHasOutput<Epilogue>) store.hold(tile, acc.strips[0]);
      });
      __syncwarp();
    });
    if constexpr (kHasOutput<Epilogue>) store.finish();
  }

 private:
  using Cursor = Pipe::Cursor;

  // A wgmma's width is part of the instruction, so each width has a loop and an accumulator of its own. If widths share
  // one, the compiler waits for each wgmma before it starts the next.
  template <int kWidth, class Compute>
  ARCWELD_DEVICE static void with_narrowest_accumulator(const Tile& tile, const Compute& compute) {
    if constexpr (constexpr int kNarrower = kWidth - kWidthGranule; kHasNarrowTiles<Problem> && kNarrower > 0) {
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

  Pipe pipeline_;
  Staging staging_;
  PersistentQueue<kGathers> queue_;
};

template <class Mainloop, class Problem, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kWorkerClusterSize)
    gemm_kernel(const __grid_constant__ TensorMaps<Problem> maps, const __grid_constant__ Scheduler scheduler,
                const __grid_constant__ Epilogue epilogue, unsigned* job_claims) {
  run_block<Block<Mainloop, Problem>>(maps, scheduler, epilogue, job_claims);
}

// How the consumers share a block's work.
enum class Schedule : std::uint8_t {
  kCooperative,  // They split each tile by rows. That hides the store, but not the epilogue.
  kPingPong,     // They take whole tiles in turn, so that one's epilogue runs during the other's wgmmas.
};

template <int kWidth, Schedule kSchedule>
struct Mainloop {
  static constexpr int kTileM = kWorkerClusterSize * kBlockRows;
  static constexpr int kTileN = kWidth;
  static constexpr bool kTakesTurns = kSchedule == Schedule::kPingPong;
  static constexpr int kInterleave = kTakesTurns ? kConsumers : 1;

  static int workers(Device device) { return most_workers(device); }

  // No matrix is empty, and each has contiguous rows that start on 16 bytes. `job_claims` is a word of device
  // memory that holds 0, and will again afterwards.
  template <class Problem, SchedulerFor<Mainloop> Scheduler, TileEpilogue Epilogue>
    requires OutputIsOneOf<Epilogue, Output::kNone, Output::kTile> || (ReadsStaging<Epilogue> && !kTakesTurns)
  static void launch(const gpu::Stream& stream, unsigned* job_claims, const Problem& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    using Storage = Block<Mainloop, Problem>;
    TensorMaps<Problem> maps = Storage::Pipe::map_operands(problem);
    if (stores_tile(epilogue)) maps.out = maps.out.of(problem.out, Storage::Staging::Box::kRows);
    stream.launch(gemm_kernel<Mainloop, Problem, Scheduler, Epilogue>,
                  persistent_grid<Storage>(stream.device(), scheduler.most_jobs()), maps, scheduler, epilogue,
                  job_claims);
  }
};

}  // namespace sm90

// The wider tile moves the fewest bytes. One consumer's registers hold only the narrower.
using CooperativeMainloop = sm90::Mainloop<256, sm90::Schedule::kCooperative>;
using PingPongMainloop = sm90::Mainloop<192, sm90::Schedule::kPingPong>;

}  // namespace arcweld::gemm
