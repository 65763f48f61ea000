#include "loss/policy_loss.h"

namespace arcweld::policy {
namespace {

// Calls `visit(item)` for `count` items of `size` tokens each, in tasks large enough to be worth a thread.
template <class Visit>
void for_each(int64_t count, int64_t size, int threads, const Visit& visit) {
  const int64_t step = ceil_div(int64_t{8192}, size);
  cpu::parallel_for(ceil_div(count, step), threads, [&](int64_t task, int /*thread*/) {
    for (int64_t item = task * step; item < std::min(count, (task + 1) * step); ++item) visit(item);
  });
}

template <class Sum>
void for_each_sequence(const Sum& sum, int threads) {
  const Sequences& sequences = sum.batch.sequences;
  for_each(sequences.count, sequences.length, threads, [&](int64_t sequence) {
    SequenceTotals totals{};
    for (int64_t position = 0; position < sequences.length; ++position) {
      softmax::add_terms(totals, sum.terms(sequence, sequence * sequences.length + position));
    }
    sum.finish(sequence, totals);
  });
}

}  // namespace

void run_cpu(Forward pass, Arena& arena, const Context& context) {
  take_sequences(pass.batch, arena);
  if (arena.is_measuring()) return;

  const int threads = cpu::thread_count(context);
  for_each_sequence(MeanLogRatio{pass.batch}, threads);
  softmax::sum_rows(pass, pass.batch.reducer.live.count(), threads);
}

void run_cpu(Backward pass, Arena& arena, const Context& context) {
  take_sequences(pass.batch, arena);
  if (arena.is_measuring()) return;

  const int threads = cpu::thread_count(context);
  const float weight = softmax::find_weight(pass.batch.reducer);
  for_each_sequence(MeanLogRatio{pass.batch}, threads);
  for_each_sequence(SharedSlope{pass.batch, pass.upstream}, threads);
  for_each(pass.batch.reducer.live.count(), 1, threads,
           [&](int64_t token) { pass.grad_logp[token] = pass.gradient(token, weight); });
}

}  // namespace arcweld::policy
