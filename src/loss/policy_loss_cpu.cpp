// `policy_loss` on the CPU. Consecutive tokens are loaded one input at a time, so that their arithmetic vectorises.
#include <algorithm>
#include <vector>

#include "core/cpu.h"
#include "loss/policy_loss.h"

namespace arcweld::policy {
namespace {

constexpr int kChunkSize = 512;
constexpr int64_t kTaskTokens = int64_t{16} * kChunkSize;

// The inputs of consecutive tokens.
struct Chunk {
  using Floats = std::array<float, kChunkSize>;

  void load(const Batch& batch, const Rows& gradient) {
    load(batch.logp, logp);
    load(batch.policy.old_logp, old_logp);
    load(batch.policy.advantages, advantage);
    load(batch.policy.ref_logp, ref_logp);
    load(batch.policy.weights, weight, 1);
    load(gradient, upstream);
    const softmax::LiveRows live = batch.reducer.live;
    for (int64_t i = 0; i < count; ++i) is_live[i] = static_cast<int>(live[first + i]);
    if (batch.sequences.are_used) load(batch.sequences);
  }

  [[nodiscard]] ARCWELD_INLINE Sample sample(int64_t i) const {
    return {old_logp[i], advantage[i], ref_logp[i], weight[i]};
  }

  int64_t first = 0;
  int64_t count = 0;
  Floats logp{};
  Floats old_logp{};
  Floats advantage{};
  Floats ref_logp{};
  Floats weight{};
  Floats upstream{};
  std::array<int, kChunkSize> is_live{};
  // The fields of each token's `Sequence`.
  Floats shared_log_ratio{};
  Floats shared_slope{};

 private:
  void load(const Rows& scalars, Floats& values, float otherwise = 0) const {
    if (scalars.data == nullptr) return values.fill(otherwise);
    const int64_t length = scalars.rank > 1 ? scalars.sizes[scalars.rank - 1] : first + count;
    for (int64_t i = 0, size = 0; i < count; i += size) {
      size = std::min(count - i, length - (first + i) % length);
      cpu::convert(cpu::plane_of(scalars, first + i).transposed(), cpu::floats(&values[i]), 1, size);
    }
  }

  void load(const Sequences& sequences) {
    for (int64_t i = 0, size = 0; i < count; i += size) {
      const int64_t index = sequences.find(first + i);
      const Sequence sequence = sequences.at(index);
      size = index == Sequences::kNone ? 1 : std::min(count, sequences.bounds(index).end - first) - i;
      std::fill_n(&shared_log_ratio[i], size, sequence.log_ratio);
      std::fill_n(&shared_slope[i], size, sequence.slope);
    }
  }
};

// Calls `visit(task, chunk)`. Tasks have a fixed size, and each takes its chunks in order.
template <class Visit>
void for_each_chunk(const Batch& batch, const Rows& upstream, const Context& context, const Visit& visit) {
  const int64_t tokens = batch.logp.count;
  cpu::parallel_for(ceil_div(tokens, kTaskTokens), cpu::thread_count(context), [&](int64_t task, int /*thread*/) {
    const int64_t end = std::min(tokens, (task + 1) * kTaskTokens);
    Chunk chunk;
    for (chunk.first = task * kTaskTokens; chunk.first < end; chunk.first += kChunkSize) {
      chunk.count = std::min<int64_t>(kChunkSize, end - chunk.first);
      chunk.load(batch, upstream);
      visit(task, chunk);
    }
  });
}

template <class Sum>
void for_each_sequence(const Sum& sum, const Context& context) {
  const Sequences& sequences = sum.batch.sequences;
  cpu::parallel_ranges(sequences.count, sequences.length, context, [&](int64_t first, int64_t end) {
    for (int64_t sequence = first; sequence < end; ++sequence) {
      SequenceTotals totals{};
      const Sequences::Bounds bounds = sequences.bounds(sequence);
      for (int64_t token = bounds.first; token < bounds.end; ++token)
        softmax::add_terms(totals, sum.terms(sequence, token));
      sum.finish(sequence, totals);
    }
  });
}

ARCWELD_VECTORIZED Forward::Totals sum_losses(const Forward& pass, const Chunk& chunk) {
  const Objective objective = pass.batch.policy.objective;
  const bool has_sequences = pass.batch.sequences.are_used;
  const int64_t count = chunk.count;
  Chunk::Floats penalties{};
  if (pass.batch.policy.has_reference) {
    for (int64_t i = 0; i < count; ++i) penalties[i] = Objective::divergence(chunk.logp[i], chunk.sample(i)).value;
  }
  Chunk::Floats losses;
  int live = 0;
  int clipped = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float shared = chunk.shared_log_ratio[i];
    Term surrogate =
        objective.surrogate(has_sequences ? shared : chunk.logp[i] - chunk.old_logp[i], chunk.logp[i], chunk.sample(i));
    const float loss = objective.penalised(surrogate.value, penalties[i]);
    losses[i] = chunk.is_live[i] != 0 ? loss : 0;
    penalties[i] = chunk.is_live[i] != 0 ? penalties[i] : 0;
    live += chunk.is_live[i];
    clipped += surrogate.is_clipped ? chunk.is_live[i] : 0;
  }
  if (!pass.batch.reducer.reduces()) std::copy_n(losses.begin(), count, pass.results.loss + chunk.first);
  if (float* masked = pass.masked_logp; masked != nullptr) {
    for (int64_t i = 0; i < count; ++i) masked[chunk.first + i] = chunk.is_live[i] != 0 ? chunk.logp[i] : 0;
  }
  double loss = 0;
  double kl = 0;
#pragma omp simd reduction(+ : loss, kl)
  for (int64_t i = 0; i < count; ++i) {
    loss += losses[i];
    kl += penalties[i];
  }
  return {loss, static_cast<double>(live), static_cast<double>(clipped), kl};
}

ARCWELD_VECTORIZED void write_gradient(const Backward& pass, const Chunk& chunk, float weight) {
  const Objective objective = pass.batch.policy.objective;
  const bool has_sequences = pass.batch.sequences.are_used;
  float* gradient = pass.grad_logp + chunk.first;
  for (int64_t i = 0, count = chunk.count; i < count; ++i) {
    const float logp = chunk.logp[i];
    const float shared = chunk.shared_log_ratio[i];
    const float log_ratio = has_sequences ? shared : logp - chunk.old_logp[i];
    const float slope = slope_of(objective, {log_ratio, chunk.shared_slope[i]}, has_sequences, logp, chunk.sample(i),
                                 chunk.upstream[i]);
    gradient[i] = chunk.is_live[i] != 0 ? weight * slope : 0;
  }
}

}  // namespace

void run_cpu(Forward pass, Arena& arena, const Context& context) {
  take_sequences(pass.batch, arena);
  if (arena.is_measuring()) return;

  for_each_sequence(MeanLogRatio{pass.batch}, context);
  std::vector<Forward::Totals> shares(ceil_div(pass.batch.logp.count, kTaskTokens));
  for_each_chunk(pass.batch, {}, context,
                 [&](int64_t task, const Chunk& chunk) { softmax::add_terms(shares[task], sum_losses(pass, chunk)); });
  Forward::Totals totals{};
  for (const Forward::Totals& share : shares) softmax::add_terms(totals, share);
  pass.finish(totals);
}

void run_cpu(Backward pass, Arena& arena, const Context& context) {
  take_sequences(pass.batch, arena);
  if (arena.is_measuring()) return;

  const float weight = softmax::find_weight(pass.batch.reducer);
  for_each_sequence(MeanLogRatio{pass.batch}, context);
  for_each_sequence(SharedSlope{pass.batch, pass.upstream}, context);
  for_each_chunk(pass.batch, pass.upstream, context,
                 [&](int64_t /*task*/, const Chunk& chunk) { write_gradient(pass, chunk, weight); });
}

}  // namespace arcweld::policy
