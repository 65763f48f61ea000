// The head on Hopper's mainloop for floats.
#include "gemm/sm90/float_mainloop.cuh"
#include "head/backward_gpu.cuh"
#include "head/forward_gpu.cuh"
#include "head/gradient_launches.cuh"

namespace arcweld::head {
namespace {

// In each of the roles that kernels_sm90.cuh describes.
struct FloatKernels {
  using ScoreMainloop = gemm::FloatMainloop;
  using ScoreScheduler = gemm::TileScheduler<ScoreMainloop>;
  using FewRowsMainloop = gemm::FloatMainloop;
  using GradientMainloop = gemm::FloatMainloop;

  template <class Visit>
  static void with_type(DType /*dtype*/, const Visit& visit) {
    visit(float{});
  }
};

}  // namespace

void run_hopper_fp32(const Forward& pass, Arena& arena, const Site& site) { run_gpu<FloatKernels>(pass, arena, site); }
void run_hopper_fp32(const Backward& pass, Arena& arena, const Site& site) { run_gpu<FloatKernels>(pass, arena, site); }

}  // namespace arcweld::head
