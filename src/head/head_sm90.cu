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
  static constexpr bool kDependentLaunch = true;
};

template <class Pass>
void run(const Pass& pass, Arena& arena, const Context& context) {
  gpu::with_16_bit_type(pass.problem.hidden.dtype,
                        [&]<class T>(T) { run_gpu<HopperKernels, T>(pass, arena, context); });
}

}  // namespace

void run_hopper(const Forward& pass, Arena& arena, const Context& context) { run(pass, arena, context); }
void run_hopper(const Backward& pass, Arena& arena, const Context& context) { run(pass, arena, context); }

}  // namespace arcweld::head
