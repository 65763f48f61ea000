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
};

template <class Pass>
void run(const Pass& pass, Arena& arena, const Site& site) {
  gpu::with_float_type(pass.problem.hidden.dtype,
                       [&]<class T>(T) { run_gpu<PortableKernels, T>(pass, arena, site.portable()); });
}

}  // namespace

void run_cuda(const Forward& pass, Arena& arena, const Site& site) { run(pass, arena, site); }
void run_cuda(const Backward& pass, Arena& arena, const Site& site) { run(pass, arena, site); }

}  // namespace arcweld::head
