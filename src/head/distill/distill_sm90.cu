// Distillation on Hopper's main loops.
#include "gemm/sm90_paired_loop.cuh"
#include "head/distill/launches.cuh"
#include "head/kernels_sm90.cuh"

namespace arcweld::head::distill {

void run_hopper(const Forward& pass, Arena& arena, const Site& site) { run_gpu<gemm::PairedLoop>(pass, arena, site); }

void run_hopper(const Backward& pass, Arena& arena, const Site& site) {
  run_gpu<gemm::PairedLoop, HopperKernels>(pass, arena, site);
}

}  // namespace arcweld::head::distill
