// Distillation on the portable main loops.
#include "gemm/portable/dual_mainloop.cuh"
#include "head/distill/launches.cuh"
#include "head/kernels_portable.cuh"

namespace arcweld::head::distill {

void run_cuda(const Forward& pass, Arena& arena, const Site& site) {
  run_gpu<gemm::PortableDualMainloop>(pass, arena, site.portable());
}

void run_cuda(const Backward& pass, Arena& arena, const Site& site) {
  run_gpu<gemm::PortableDualMainloop, PortableKernels>(pass, arena, site.portable());
}

}  // namespace arcweld::head::distill
