#include "head/backward_gpu.cuh"
#include "head/kernels_sm90.cuh"

namespace arcweld::head {

void run_hopper(const Backward& pass, Arena& arena, const Site& site) { run_gpu<HopperKernels>(pass, arena, site); }

}  // namespace arcweld::head
