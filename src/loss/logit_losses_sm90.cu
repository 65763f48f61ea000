#include "cuda/runtime.cuh"
#include "loss/cluster.cuh"

namespace arcweld::loss {
namespace {

template <class Objective, Form kForm>
auto* kernel_for(const Inputs& inputs) {
  const bool is_bf16 = inputs.logits.dtype == DType::kBFloat16 &&
                       (!Objective::Fold::kHasTeacher || inputs.teacher.dtype == DType::kBFloat16);
  return is_bf16 ? &run_rows_in_clusters<Objective, kForm, true> : &run_rows_in_clusters<Objective, kForm, false>;
}

auto* kernel_for(const Forward<SoftmaxObjective>& pass) {
  const auto& [entropy, argmax, mean] = pass.objective.extras;
  const softmax::Tokens& tokens = pass.objective.tokens;
  if (!entropy && !argmax && !mean) {
    if (!tokens.map.is_capped()) return kernel_for<SoftmaxObjective, Form::kPlain>(pass.inputs);
    const bool is_coarse = tokens.temperature.data == nullptr && tokens.map.log2_factor <= kLargestCoarseFactor;
    if (is_coarse && pass.inputs.logits.dtype == DType::kBFloat16)
      return &run_rows_in_clusters<SoftmaxObjective, Form::kCapped, true>;
  }
  return kernel_for<SoftmaxObjective, Form::kAny>(pass.inputs);
}

auto* kernel_for(const Forward<DistillObjective>& pass) {
  const DistillFold& fold = pass.objective.fold;
  if (fold.has_probabilities) return &run_rows_in_clusters<DistillObjective, Form::kAny, false>;
  return fold.is_reverse ? kernel_for<DistillObjective, Form::kReverse>(pass.inputs)
                         : kernel_for<DistillObjective, Form::kForward>(pass.inputs);
}

auto* kernel_for(const Forward<JsdObjective>& pass) { return kernel_for<JsdObjective, Form::kJsd>(pass.inputs); }

}  // namespace

template <class Objective>
bool try_run_in_clusters(const gpu::Stream& stream, const Forward<Objective>& pass, const Slicing& slicing) {
  // Enough to keep memory busy between two kernels, and little enough to stay in L2.
  constexpr int kPrefetchedBytes = 20 << 20;
  const int shared_bytes = slicing.shared_bytes(pass.inputs, Objective::Fold::kHasTeacher);
  return stream.try_launch(kernel_for(pass),
                           {.blocks = pass.inputs.rows() * slicing.count,
                            .threads = slicing.threads + kWarpSize,
                            .shared_bytes = shared_bytes,
                            .cluster = slicing.count,
                            .most_shared_bytes = kMostSharedBytes},
                           pass, slicing, kPrefetchedBytes / shared_bytes);
}

template bool try_run_in_clusters(const gpu::Stream&, const Forward<SoftmaxObjective>&, const Slicing&);
template bool try_run_in_clusters(const gpu::Stream&, const Forward<DistillObjective>&, const Slicing&);
template bool try_run_in_clusters(const gpu::Stream&, const Forward<JsdObjective>&, const Slicing&);

}  // namespace arcweld::loss
