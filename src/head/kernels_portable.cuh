// The portable main loop, in each of the roles that kernels_sm90.cuh describes.
#pragma once

#include "gemm/dense_scheduler.cuh"
#include "gemm/portable_mainloop.cuh"

namespace arcweld::head {

struct PortableKernels {
  using ScoreLoop = gemm::PortableLoop;
  using ScoreScheduler = gemm::DenseScheduler<ScoreLoop>;
  using FewRowsLoop = gemm::PortableLoop;
  using GradientLoop = gemm::PortableLoop;

  template <class Visit>
  static void with_type(DType dtype, const Visit& visit) {
    gpu::with_float_type(dtype, visit);
  }
};

}  // namespace arcweld::head
