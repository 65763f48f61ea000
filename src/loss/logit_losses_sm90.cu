#include "cuda/runtime.cuh"
#include "loss/cluster.cuh"

namespace arcweld::loss {

template <class Objective>
void run_in_clusters(const gpu::Stream& stream, const Forward<Objective>& pass, const Slicing& slicing) {
  constexpr int kMarginsBytes = 16 << 10;
  // Enough to keep memory busy between two kernels, and little enough to stay in L2.
  constexpr int kPrefetchedBytes = 20 << 20;
  const int shared_bytes = slicing.shared_bytes(pass.inputs, Objective::Fold::kHasTeacher);
  stream.launch(run_rows_in_clusters<Objective>,
                {.blocks = pass.inputs.rows() * slicing.count,
                 .threads = slicing.threads + kWarpSize,
                 .shared_bytes = shared_bytes,
                 .cluster = slicing.count,
                 .most_shared_bytes = kLargestSlice + kMarginsBytes},
                pass, slicing, kPrefetchedBytes / shared_bytes);
}

template void run_in_clusters(const gpu::Stream&, const Forward<SoftmaxObjective>&, const Slicing&);
template void run_in_clusters(const gpu::Stream&, const Forward<DistillObjective>&, const Slicing&);

}  // namespace arcweld::loss
