#include "loss/policy_loss.h"
#include "softmax/row_sums.cuh"

namespace arcweld::policy {
namespace {

constexpr int kThreads = 256;

gpu::Grid grid_for(int64_t blocks) { return {std::min<int64_t>(blocks, 1 << 16), kThreads}; }

// A block owns a sequence, so the order of the additions depends on its length alone.
template <class Sum>
__global__ void __launch_bounds__(kThreads) sum_sequences(const __grid_constant__ Sum sum) {
  const Sequences& sequences = sum.batch.sequences;
  gpu::await_previous_kernel();
  for (int64_t sequence = gpu::block_index(); sequence < sequences.count; sequence += gpu::block_count()) {
    SequenceTotals totals{};
    const auto [first, end] = sequences.bounds(sequence);
    for (int64_t token = first + gpu::thread_index(); token < end; token += kThreads) {
      softmax::add_terms(totals, sum.terms(sequence, token));
    }
    softmax::sum_over_block<kThreads>(totals);
    if (gpu::thread_index() == 0) sum.finish(sequence, totals);
    __syncthreads();
  }
}

// A thread owns a token.
__global__ void __launch_bounds__(kThreads)
    write_gradients(const __grid_constant__ Backward pass, const float* found_weight) {
  const softmax::Reducer& reducer = pass.batch.reducer;
  gpu::await_previous_kernel();
  const float weight = reducer.counts_rows ? *found_weight : reducer.weight(0);
  for (int64_t token = int64_t{gpu::block_index()} * kThreads + gpu::thread_index(); token < reducer.live.count();
       token += int64_t{gpu::block_count()} * kThreads) {
    pass.grad_logp[token] = pass.gradient(token, weight);
  }
}

template <class Sum>
void for_each_sequence(const gpu::Stream& stream, const Sum& sum) {
  stream.launch(sum_sequences<Sum>, grid_for(sum.batch.sequences.count), sum);
}

}  // namespace

void run_cuda(Forward pass, Arena& arena, const Site& site) {
  const auto partials = softmax::Partials::take(arena);
  take_sequences(pass.batch, arena);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  for_each_sequence(stream, MeanLogRatio{pass.batch});
  softmax::sum_rows(stream, pass, pass.batch.reducer.live.count(), partials);
}

void run_cuda(Backward pass, Arena& arena, const Site& site) {
  const auto partials = softmax::Partials::take(arena);
  auto* const weight = arena.take<float>(1);
  take_sequences(pass.batch, arena);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  const softmax::Reducer& reducer = pass.batch.reducer;
  if (reducer.counts_rows) softmax::find_weight(stream, reducer, partials, weight);
  for_each_sequence(stream, MeanLogRatio{pass.batch});
  for_each_sequence(stream, SharedSlope{pass.batch, pass.upstream});
  stream.launch(write_gradients, grid_for(ceil_div(reducer.live.count(), kThreads)), pass, weight);
}

}  // namespace arcweld::policy
