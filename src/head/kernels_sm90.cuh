// The head's main loops on Hopper. kernels_portable.cuh has the same names.
#pragma once

#include "gemm/sm90_folding_scheduler.cuh"
#include "gemm/sm90_streaming_loop.cuh"

namespace arcweld::head {

struct HopperKernels {
  using ScoreLoop = gemm::PingPongLoop;  // For hidden . weight^T, whose epilogues are heavy.
  using ScoreScheduler = gemm::sm90::FoldingScheduler<ScoreLoop>;
  using FewRowsLoop = gemm::StreamingLoop;     // That product with the same bits, for a forward pass of few tokens.
  using GradientLoop = gemm::CooperativeLoop;  // For the two products of dz.

  template <class Visit>
  static void with_type(DType dtype, const Visit& visit) {
    gpu::with_16_bit_type(dtype, visit);
  }
};

}  // namespace arcweld::head
