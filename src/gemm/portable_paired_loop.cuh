// The portable main loop for a `PairedProduct`, of any types and strides.
//
// One side's sums fill the registers, so both wait in local memory, and the epilogue takes them a strip at a time.
#pragma once

#include "cuda/with_element.cuh"
#include "gemm/paired_product.cuh"
#include "gemm/portable_mainloop.cuh"

namespace arcweld::gemm {
namespace portable {

using Strip = Fragment<1, kTileSize>;

// `out` has contiguous rows, with room for a pair after an odd last column.
template <class T>
ARCWELD_DEVICE void store_strip(const Matrix<T>& out, const Tile& tile, Strip& sums) {
#pragma unroll
  for (int r = 0; r < Strip::kOwnRows; ++r) {
    if (tile.row + Strip::row(r) >= out.rows) continue;
    T* row = out.at(tile.row + Strip::row(r), tile.col);
#pragma unroll
    for (int c = 0; c < Strip::kOwnCols; c += 2) {
      if (tile.col + Strip::col(c) >= out.cols) continue;
      *reinterpret_cast<gpu::Vector<T, 2>*>(row + Strip::col(c)) = {T{sums.at(r, c)}, T{sums.at(r, c + 1)}};
    }
  }
}

template <class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 2)
    paired_product_kernel(const __grid_constant__ PairedProduct product, const __grid_constant__ Scheduler scheduler,
                          const __grid_constant__ Epilogue epilogue) {
  gpu::await_previous_kernel();
  const auto jobs = scheduler.resolve();
  if (gpu::block_index() >= jobs.count()) return;
  typename Epilogue::Carry carries[Sums::kStrips];
  jobs.for_each_tile(gpu::block_index(), [&](Tile tile) {
    Sums waiting[2];
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const PairedProduct::Side& operands = product.sides[side];
      tile.depth = operands.depth();
      gpu::with_element(operands.a.dtype, [&]<class T>(T) {
        Sums sums;
        multiply(operands.as<T>(), tile, sums);
        waiting[side] = sums;
      });
    }
#pragma unroll 1
    for (int strip = 0; strip < Sums::kStrips; ++strip, tile.row += Sums::kStripRows) {
      Strip first;
      Strip second;
#pragma unroll
      for (int i = 0; i < Strip::kOwnRows * Strip::kOwnCols; ++i) {
        first.strips[0][i] = waiting[0].strips[strip][i];
        second.strips[0][i] = waiting[1].strips[strip][i];
      }
      epilogue(tile, first, second, carries[strip]);
      if constexpr (Epilogue::kStoresTile) {
        gpu::with_element(product.out.dtype, [&]<class T>(T) { store_strip(product.out.as<T>(), tile, second); });
      }
    }
  });
}

}  // namespace portable

struct PortablePairedLoop {
  static constexpr int kRows = PortableLoop::kRows;
  static constexpr int kCols = PortableLoop::kCols;
  static constexpr int kInterleave = 1;

  template <class Scheduler, class Epilogue>
  static void launch(const gpu::Stream& stream, unsigned* /*job_claims*/, const PairedProduct& product,
                     const Scheduler& scheduler, const Epilogue& epilogue) {
    int stage_bytes = 0;
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      gpu::with_float_type(dtype, [&]<class T>(T) {
        stage_bytes = std::max<int>(stage_bytes, sizeof(portable::Stage<Product<T, Major::kDepth, Major::kDepth>>));
      });
    }
    stream.launch(portable::paired_product_kernel<Scheduler, Epilogue>,
                  {scheduler.most_jobs(), portable::kThreads, portable::kStages * stage_bytes}, product, scheduler,
                  epilogue);
  }
};

}  // namespace arcweld::gemm
