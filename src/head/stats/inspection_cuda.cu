#include "head/kernels_portable.cuh"
#include "head/stats/inspection_gpu.cuh"

namespace arcweld::head {

void inspect_portably(const FullForward& pass, Arena& arena, const Site& site) {
  inspect<PortableKernels>(pass, arena, site);
}

}  // namespace arcweld::head
