#include "head/kernels_sm90.cuh"
#include "head/stats/inspection_gpu.cuh"

namespace arcweld::head {

void inspect_on_hopper(const FullForward& pass, Arena& arena, const Site& site) {
  inspect<HopperKernels>(pass, arena, site);
}

}  // namespace arcweld::head
