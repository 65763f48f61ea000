// Hopper's mainloop for a `DualGemm` of one 16-bit type.
//
// Its workers, roles and pipeline are those of sm90_mainloop.cuh. Each consumer owns one strip of a block's 128x192
// tile, and sums it for one side and then the other. The two sets of accumulators fill its registers, so nothing hides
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

  ARCWELD_DEVICE void prefetch_operands() const {
    for (const auto& side : sides) side.prefetch_operands();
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
  using Stages = Pipeline<typename DualMaps<T>::Side, kBlockRows, kDualTileN, 5, kClusterSize>;

  ARCWELD_DEVICE void init_barriers() {
    stages_.init_barriers(kConsumers * kWarpsPerConsumer);
    queue_.init_barriers();
  }

  template <class Scheduler>
  ARCWELD_DEVICE void dispatch(const Scheduler& scheduler, unsigned* job_claims) {
    if (gpu::rank_in_cluster() == 0) queue_.dispatch(scheduler.resolve().count(), job_claims);
  }

  template <class Scheduler>
  ARCWELD_DEVICE void produce(const DualMaps<T>& maps, const Scheduler& scheduler) {
    typename Stages::Cursor cursor = Stages::kProducerStart;
    for_each_tile<false>(scheduler, [&](const Tile& tile) {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) stages_.load(maps.sides[side], maps.tile_of(side, tile), cursor);
    });
    stages_.drain(cursor);
  }

  template <class Scheduler, class Epilogue>
  ARCWELD_DEVICE void consume(int consumer, const DualMaps<T>& maps, const Scheduler& scheduler,
                              const Epilogue& epilogue) {
    using Acc = Accumulator<1, kDualTileN>;
    const int first_row = consumer * Acc::kStripRows;
    typename Stages::Cursor cursor;
    typename Epilogue::Carry carry;
    for_each_tile<true>(scheduler, [&](const Tile& whole) __attribute__((always_inline)) {
      Acc first;
      Acc second;
      Tile tile = maps.tile_of(1, whole);
      stages_.multiply(first, Stages::steps(maps.tile_of(0, whole)), first_row, cursor, NoChore{}, [] {});
      stages_.multiply(second, Stages::steps(tile), first_row, cursor, NoChore{}, [] {});
      tile.row += first_row;
      epilogue(tile, first, second, carry);
      if constexpr (Epilogue::kStoresTile) staging_.store<T>(consumer, maps.sides[1].out, tile, second);
      __syncwarp();
    });
    if constexpr (Epilogue::kStoresTile) WarpStaging::drain();
  }

 private:
  template <bool kWholeWarp, class Scheduler, class Visit>
  ARCWELD_DEVICE void for_each_tile(const Scheduler& scheduler, const Visit& visit) {
    const auto jobs = scheduler.resolve();
    queue_.template for_each_job<kWholeWarp>(jobs.count(), [&](int job) { jobs.for_each_tile(job, visit); });
  }

  Stages stages_;
  WarpStaging staging_;
  JobQueue<1 + kConsumers * kWarpsPerConsumer> queue_;
};

template <class T, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kClusterSize)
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
  template <class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* job_claims, const DualGemm& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    gpu::with_16_bit_type(problem.sides[0].a.dtype, [&]<class T>(T) {
      using Stages = sm90::DualBlock<T>::Stages;
      sm90::DualMaps<T> maps{};
      for (int side = 0; side < 2; ++side) {
        const auto typed = problem.sides[side].as<T>();
        maps.sides[side] = {Stages::StageA::map(typed.a), Stages::StageB::map(typed.b), {}};
        maps.k_sizes[side] = problem.sides[side].k_size();
      }
      if constexpr (Epilogue::kStoresTile) {
        maps.sides[1].out = sm90::Mapped<Matrix<T>>::of(problem.out.as<T>(), sm90::WarpStaging::Box::kRows);
      }
      const int64_t clusters = std::min<int64_t>(PingPongMainloop::workers(stream.device()), scheduler.most_jobs());
      stream.launch(sm90::dual_gemm_kernel<T, Scheduler, Epilogue>,
                    {clusters * sm90::kClusterSize, sm90::kThreads, sizeof(sm90::DualBlock<T>)}, maps, scheduler,
                    epilogue, job_claims);
    });
  }
};

}  // namespace arcweld::gemm
