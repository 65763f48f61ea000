#include "cuda/runtime.cuh"
#include "loss/cluster.cuh"

namespace arcweld::loss {

template <class Objective>
void run_in_clusters(const gpu::Stream& stream, const Forward<Objective>& pass, const Slicing& slicing) {
  stream.launch(run_rows_in_clusters<Objective>,
                {pass.inputs.rows() * slicing.count, slicing.threads,
                 slicing.shared_bytes(pass.inputs, Objective::Fold::kHasTeacher), slicing.count},
                pass, slicing);
}

template void run_in_clusters(const gpu::Stream&, const Forward<SoftmaxObjective>&, const Slicing&);
template void run_in_clusters(const gpu::Stream&, const Forward<DistillObjective>&, const Slicing&);

}  // namespace arcweld::loss
