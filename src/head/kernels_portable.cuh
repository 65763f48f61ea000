// The portable mainloop, in each of the roles that kernels_sm90.cuh describes.
#pragma once

#include "gemm/portable/mainloop.cuh"
#include "gemm/schedulers/tile_scheduler.cuh"

namespace arcweld::head {

struct PortableKernels {
  using ScoreMainloop = gemm::PortableMainloop;
  using ScoreScheduler = gemm::TileScheduler<ScoreMainloop>;
  using FewRowsMainloop = gemm::PortableMainloop;
  using GradientMainloop = gemm::PortableMainloop;

  template <class Visit>
  static void with_type(DType dtype, const Visit& visit) {
    gpu::with_float_type(dtype, visit);
  }
};

}  // namespace arcweld::head
