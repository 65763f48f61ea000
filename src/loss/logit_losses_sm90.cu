#include "cuda/runtime.cuh"
#include "loss/cluster.cuh"

namespace arcweld::loss {

template <class Objective>
bool try_run_in_clusters(const gpu::Stream& stream, const Forward<Objective>& pass, const Slicing& slicing) {
  // Enough to keep memory busy between two kernels, and little enough to stay in L2.
  constexpr int kPrefetchedBytes = 20 << 20;
  const int shared_bytes = slicing.shared_bytes(pass.inputs, Objective::Fold::kHasTeacher);
  return stream.try_launch(run_rows_in_clusters<Objective>,
                           {.blocks = pass.inputs.rows() * slicing.count,
                            .threads = slicing.threads + kWarpSize,
                            .shared_bytes = shared_bytes,
                            .cluster = slicing.count,
                            .most_shared_bytes = kMostSharedBytes},
                           pass, slicing, kPrefetchedBytes / shared_bytes);
}

template bool try_run_in_clusters(const gpu::Stream&, const Forward<SoftmaxObjective>&, const Slicing&);
template bool try_run_in_clusters(const gpu::Stream&, const Forward<DistillObjective>&, const Slicing&);

}  // namespace arcweld::loss
