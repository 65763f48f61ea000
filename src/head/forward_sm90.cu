#include "head/forward_gpu.cuh"
#include "head/kernels_sm90.cuh"

namespace arcweld::head {

void run_hopper(const Forward& pass, Arena& arena, const Site& site) { run_gpu<HopperKernels>(pass, arena, site); }

}  // namespace arcweld::head
