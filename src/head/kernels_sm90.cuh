// The head's main loops on Hopper. kernels_portable.cuh has the same names.
#pragma once

#include "gemm/schedulers/folding_scheduler.cuh"
#include "gemm/sm90/streaming_mainloop.cuh"

namespace arcweld::head {

struct HopperKernels {
  using ScoreMainloop = gemm::PingPongMainloop;  // For hidden . weight^T, whose epilogues are heavy.
  using ScoreScheduler = gemm::sm90::FoldingScheduler<ScoreMainloop>;
  using FewRowsMainloop =
      gemm::StreamingMainloop;  // That product with the same bits, for a forward pass of few tokens.
  using GradientMainloop = gemm::CooperativeMainloop;  // For the two products of dz.

  template <class Visit>
  static void with_type(DType dtype, const Visit& visit) {
    gpu::with_16_bit_type(dtype, visit);
  }
};

}  // namespace arcweld::head
