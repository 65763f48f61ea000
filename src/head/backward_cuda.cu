#include "head/backward_gpu.cuh"
#include "head/kernels_portable.cuh"

namespace arcweld::head {

void run_cuda(const Backward& pass, Arena& arena, const Site& site) {
  run_gpu<PortableKernels>(pass, arena, site.portable());
}

}  // namespace arcweld::head
