// The portable mainloop for a `DualGemm`, of any types and strides.
//
// One side's accumulator fills the registers, so both wait in local memory, and the epilogue takes them a strip at a
// time.
#pragma once

#include "cuda/with_element.cuh"
#include "gemm/dual_problem.cuh"
#include "gemm/portable/mainloop.cuh"

namespace arcweld::gemm {
namespace portable {

using Strip = Accumulator<1, kTileSize>;

// `out` has contiguous rows, with room for a pair after an odd last column.
template <class T>
ARCWELD_DEVICE void store_strip(const Matrix<T>& out, const Tile& tile, Strip& acc) {
#pragma unroll
  for (int r = 0; r < Strip::kOwnRows; ++r) {
    if (tile.row + Strip::row(r) >= out.rows) continue;
    T* row = out.at(tile.row + Strip::row(r), tile.col);
#pragma unroll
    for (int c = 0; c < Strip::kOwnCols; c += 2) {
      if (tile.col + Strip::col(c) >= out.cols) continue;
      *reinterpret_cast<gpu::Vector<T, 2>*>(row + Strip::col(c)) = {T{acc.at(r, c)}, T{acc.at(r, c + 1)}};
    }
  }
}

template <class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dual_gemm_kernel(const __grid_constant__ DualGemm problem, const __grid_constant__ Scheduler scheduler,
                     const __grid_constant__ Epilogue epilogue) {
  gpu::await_previous_kernel();
  const auto jobs = scheduler.resolve();
  if (gpu::block_index() >= jobs.count()) return;
  typename Epilogue::Carry carries[Acc::kStrips];
  jobs.for_each_tile(gpu::block_index(), [&](Tile tile) {
    Acc waiting[2];
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const DualGemm::Side& operands = problem.sides[side];
      tile.k_size = operands.k_size();
      gpu::with_element(operands.a.dtype, [&]<class T>(T) {
        Acc acc;
        multiply(operands.as<T>(), tile, acc);
        waiting[side] = acc;
      });
    }
#pragma unroll 1
    for (int strip = 0; strip < Acc::kStrips; ++strip, tile.row += Acc::kStripRows) {
      Strip first;
      Strip second;
#pragma unroll
      for (int i = 0; i < Strip::kOwnRows * Strip::kOwnCols; ++i) {
        first.strips[0][i] = waiting[0].strips[strip][i];
        second.strips[0][i] = waiting[1].strips[strip][i];
      }
      epilogue(tile, first, second, carries[strip]);
      if constexpr (kHasOutput<Epilogue>) {
        gpu::with_element(problem.out.dtype, [&]<class T>(T) { store_strip(problem.out.as<T>(), tile, second); });
      }
    }
  });
}

}  // namespace portable

struct PortableDualMainloop {
  static constexpr int kTileM = PortableMainloop::kTileM;
  static constexpr int kTileN = PortableMainloop::kTileN;
  static constexpr int kInterleave = 1;

  template <SchedulerFor<PortableDualMainloop> Scheduler, DualEpilogue Epilogue>
    requires OutputIsOneOf<Epilogue, Output::kNone, Output::kTile>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const DualGemm& problem,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    stream.launch(portable::dual_gemm_kernel<Scheduler, Epilogue>,
                  {scheduler.most_jobs(), portable::kThreads, portable::kStages * portable::kStageBytes}, problem,
                  scheduler, epilogue);
  }
};

}  // namespace arcweld::gemm
