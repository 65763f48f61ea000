// The head on Hopper's main loop.
#include "gemm/sm90_mainloop.cuh"
#include "head/linear_logp_gpu.cuh"

namespace arcweld::head {
namespace {

struct HopperKernels {
  using ScoreLoop = gemm::PingPongLoop;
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
