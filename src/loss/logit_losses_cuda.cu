// The losses on logits on a GPU: how rows are cut, and the sequence of launches.
#include <algorithm>

#include "cuda/runtime.cuh"
#include "loss/kernels.cuh"
#include "softmax/row_sums.cuh"

namespace arcweld::loss {

namespace {

template <class Gradient>
void differentiate(const gpu::Stream& stream, const Backward<Gradient>& pass) {
  const Slicing slicing = cut_rows(pass.inputs, Gradient::kHasTeacher);
  int64_t blocks = pass.inputs.rows() * slicing.count;
  // It may have nothing to do, and then a block for each slice would take longer to start than all the rest.
  if (pass.holds_unit_gradient)
    blocks = std::min<int64_t>(blocks, int64_t{6} * gpu::multiprocessor_count(stream.device()));
  stream.launch(differentiate_slices<Gradient>,
                {blocks, slicing.threads, slicing.shared_bytes(pass.inputs, Gradient::kHasTeacher)}, pass, slicing);
}

template <class Objective>
void run_in_slices(const gpu::Stream& stream, const Forward<Objective>& pass, const Slicing& slicing,
                   typename Objective::Fold::Summary* summaries) {
  const int64_t rows = pass.inputs.rows();
  auto parts = pass.gathered();
  if (!pass.exchange.only_merges()) {
    const gpu::Grid grid{.blocks = rows * slicing.count,
                         .threads = slicing.threads,
                         .shared_bytes = slicing.shared_bytes(pass.inputs, Objective::Fold::kHasTeacher),
                         .most_shared_bytes = kMostSharedBytes};
    stream.launch(summarize_slices<Objective>, grid, pass, slicing, summaries);
    parts = {{summaries, {slicing.count, 1}}, slicing.count};
  }
  stream.launch(close_rows<Objective>, {ceil_div(rows, kMaxThreads / kWarpSize), kMaxThreads}, pass, parts);
  if (pass.gradient != nullptr) {
    differentiate(stream, Backward<typename Objective::Gradient>{pass.inputs, pass.saved, {}, pass.gradient});
  }
}

}  // namespace

template <class Objective>
void run_cuda(Forward<Objective> pass, Arena& arena, const Site& site) {
  bool is_capped = false;
  if constexpr (std::is_same_v<Objective, SoftmaxObjective>) is_capped = pass.objective.tokens.map.is_capped();
  const Slicing slicing = cut_rows(pass.inputs, Objective::Fold::kHasTeacher, site.is_hopper(), is_capped);
  const bool only_merges = pass.exchange.only_merges();
  const bool suits_clusters = site.is_hopper() && slicing.count <= kMaxCluster && !only_merges;
  const bool may_run_in_slices = !suits_clusters || slicing.count > gpu::kSureCluster;

  pass.place_row_losses(arena);
  const auto partials = softmax::Partials::take(arena);
  auto* const summaries = arena.take<typename Objective::Fold::Summary>(
      may_run_in_slices && !only_merges ? pass.inputs.rows() * slicing.count : 0);
  auto* const weight = arena.take<float>(1);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  if (pass.saved != nullptr && pass.reducer.counts_rows) {
    pass.counted_weight = weight;
    softmax::find_weight(stream, pass.reducer, partials, weight);
  }
  bool has_run = false;
  if constexpr (kHasHopper) has_run = suits_clusters && try_run_in_clusters(stream, pass, slicing);
  if (!has_run) run_in_slices(stream, pass, slicing, summaries);

  if (pass.exchange.only_summarizes) return;
  if (const auto sum = pass.grpo_sum()) {
    softmax::sum_rows(stream, *sum, pass.inputs.rows(), partials);
  } else if (pass.reducer.reduces()) {
    softmax::reduce_losses(stream, pass.reducer, partials, pass.objective.losses, pass.results.loss, nullptr);
  }
}

template <class Gradient>
void run_cuda(const Backward<Gradient>& pass, const Site& site) {
  differentiate(gpu::Stream(site), pass);
}

template void run_cuda(Forward<SoftmaxObjective>, Arena&, const Site&);
template void run_cuda(Forward<DistillObjective>, Arena&, const Site&);
template void run_cuda(Forward<JsdObjective>, Arena&, const Site&);
template void run_cuda(const Backward<SoftmaxGradient>&, const Site&);
template void run_cuda(const Backward<DistillGradient>&, const Site&);

}  // namespace arcweld::loss
