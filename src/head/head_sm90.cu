// The head on Hopper's main loops.
#include "gemm/sm90_folding_scheduler.cuh"
#include "gemm/sm90_streaming_loop.cuh"
#include "head/head_gpu.cuh"

namespace arcweld::head {
namespace {

struct HopperKernels {
  using ScoreLoop = gemm::PingPongLoop;
  using ScoreScheduler = gemm::sm90::FoldingScheduler<ScoreLoop>;
  using FewRowsLoop = gemm::StreamingLoop;
  using GradientLoop = gemm::CooperativeLoop;
};

template <class Pass>
void run(const Pass& pass, Arena& arena, const Site& site) {
  gpu::with_16_bit_type(pass.problem.hidden.dtype, [&]<class T>(T) { run_gpu<HopperKernels, T>(pass, arena, site); });
}

}  // namespace

void run_hopper(const Forward& pass, Arena& arena, const Site& site) { run(pass, arena, site); }
void run_hopper(const Backward& pass, Arena& arena, const Site& site) { run(pass, arena, site); }

}  // namespace arcweld::head
