// Distillation on Hopper's main loops.
#include "gemm/sm90/dual_mainloop.cuh"
#include "head/distill/launches.cuh"
#include "head/kernels_sm90.cuh"

namespace arcweld::head::distill {

void run_hopper(const Forward& pass, Arena& arena, const Site& site) { run_gpu<gemm::DualMainloop>(pass, arena, site); }

void run_hopper(const Backward& pass, Arena& arena, const Site& site) {
  run_gpu<gemm::DualMainloop, HopperKernels>(pass, arena, site);
}

}  // namespace arcweld::head::distill
