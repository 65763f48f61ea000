// Hopper's mainloop for a `DualGemm` of one 16-bit type.
//
// Its workers, roles and pipeline are those of mainloop.cuh. Each consumer owns one strip of a block's 128x192
// tile, and sums it for one side and then the other. The two accumulators fill its registers, so nothing hides
// the epilogue but the loads for the next tile.
#pragma once

#include "gemm/dual_problem.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace arcweld::gemm {
namespace sm90 {

inline constexpr int kDualTileN = 192;

template <class T>
struct DualMaps {
  using Side = Gemm<T, Major::kK, Major::kK>;

  TensorMaps<Side> sides[2];  // The second has the result's.
  int k_sizes[2];

  ARCWELD_DEVICE void prefetch_maps() const {
    for (const auto& side : sides) side.prefetch_maps();
  }

  [[nodiscard]] ARCWELD_DEVICE Tile tile_of(int side, Tile tile) const {
    tile.row += gpu::rank_in_cluster() * kBlockRows;
    tile.k_size = k_sizes[side];
    return tile;
  }
};

template <class T>
class DualBlock {
 public:
  static constexpr bool kIsPersistent = true;
  static constexpr bool kGathers = false;
  static constexpr int kClusterSize = kWorkerClusterSize;
  using Pipe = PersistentPipeline<typename DualMaps<T>::Side, kDualTileN, WarpStaging>;

  ARCWELD_DEVICE void init_barriers() {
    pipeline_.init_barriers(kConsumers * kWarpsPerWarpgroup);
    queue_.init_barriers();
  }

  ARCWELD_DEVICE PersistentQueue<kGathers>& queue() { return queue_; }

  template <class Scheduler>
  ARCWELD_DEVICE void produce(const DualMaps<T>& maps, const Scheduler& scheduler) {
    Cursor cursor = Cursor::of_producer();
    for_each_tile<false>(scheduler, [&](const Tile& tile) {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) pipeline_.load(maps.sides[side], maps.tile_of(side, tile), cursor);
    });
    pipeline_.drain(cursor);
  }

  template <class Scheduler, class Epilogue>
  ARCWELD_DEVICE void consume(ConsumerWarp warp, const DualMaps<T>& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    using Acc = Accumulator<1, kDualTileN>;
    const int first_row = warp.consumer * Acc::kStripRows;
    Cursor cursor;
    typename Epilogue::Carry carry;
    for_each_tile<true>(scheduler, [&](const Tile& whole) __attribute__((always_inline)) {
      Acc first;
      Acc second;
      Tile tile = maps.tile_of(1, whole);
      pipeline_.multiply(first, Pipe::steps(maps.tile_of(0, whole)), first_row, cursor, NoChore{}, [] {});
      pipeline_.multiply(second, Pipe::steps(tile), first_row, cursor, NoChore{}, [] {});
      tile.row += first_row;
      epilogue(tile, first, second, carry);
      if constexpr (kHasOutput<Epilogue>) staging_.store<T>(warp.consumer, maps.sides[1].out, tile, second);
      __syncwarp();
    });
    if constexpr (kHasOutput<Epilogue>) WarpStaging::drain();
  }

 private:
  using Cursor = Pipe::Cursor;

  template <bool kWholeWarp, class Scheduler, class Visit>
  ARCWELD_DEVICE void for_each_tile(const Scheduler& scheduler, const Visit& visit) {
    const auto jobs = scheduler.resolve();
    queue_.template for_each_job<kWholeWarp>(jobs.count(), [&](int job) { jobs.for_each_tile(job, visit); });
  }

  Pipe pipeline_;
  WarpStaging staging_;
  PersistentQueue<kGathers> queue_;
};

template <class T, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kWorkerClusterSize)
    dual_gemm_kernel(const __grid_constant__ DualMaps<T> maps, const __grid_constant__ Scheduler scheduler,
                     const __grid_constant__ Epilogue epilogue, unsigned* job_claims) {
  run_block<DualBlock<T>>(maps, scheduler, epilogue, job_claims);
}

}  // namespace sm90

struct DualMainloop {
  static constexpr int kTileM = PingPongMainloop::kTileM;
  static constexpr int kTileN = sm90::kDualTileN;
  static constexpr int kInterleave = 1;

  // Takes what `sm90::Mainloop::launch` does.
  template <SchedulerFor<DualMainloop> Scheduler, DualEpilogue Epilogue>
    requires OutputIsOneOf<Epilogue, Output::kNone, Output::kTile>
  static void launch(const gpu::Stream& stream, unsigned* job_claims, const DualGemm& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    gpu::with_16_bit_type(problem.sides[0].a.dtype, [&]<class T>(T) {
      using Storage = sm90::DualBlock<T>;
      sm90::DualMaps<T> maps{};
      for (int side = 0; side < 2; ++side) {
        maps.sides[side] = Storage::Pipe::map_operands(problem.sides[side].as<T>());
        maps.k_sizes[side] = problem.sides[side].k_size();
      }
      if constexpr (kHasOutput<Epilogue>) {
        maps.sides[1].out = sm90::Mapped<Matrix<T>>::of(problem.out.as<T>(), sm90::WarpStaging::Box::kRows);
      }
      stream.launch(sm90::dual_gemm_kernel<T, Scheduler, Epilogue>,
                    sm90::persistent_grid<Storage>(stream.device(), scheduler.most_jobs()), maps, scheduler, epilogue,
                    job_claims);
    });
  }
};

}  // namespace arcweld::gemm
