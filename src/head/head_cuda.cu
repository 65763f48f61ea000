// The head on the portable main loop.
#include "gemm/portable_mainloop.cuh"
#include "head/head_gpu.cuh"

namespace arcweld::head {
namespace {

struct PortableKernels {
  using ScoreLoop = gemm::PortableLoop;
  using ScoreScheduler = DenseScheduler<ScoreLoop>;
  using FewRowsLoop = gemm::PortableLoop;
  using GradientLoop = gemm::PortableLoop;
  static constexpr bool kDependentLaunch = false;
};

template <class Pass>
void run(const Pass& pass, Arena& arena, const Context& context) {
  gpu::with_float_type(pass.problem.hidden.dtype,
                       [&]<class T>(T) { run_gpu<PortableKernels, T>(pass, arena, context); });
}

}  // namespace

void run_portable(const Forward& pass, Arena& arena, const Context& context) { run(pass, arena, context); }
void run_portable(const Backward& pass, Arena& arena, const Context& context) { run(pass, arena, context); }

}  // namespace arcweld::head
