// What `policy_loss` hands to its back ends, and the steps that they share.
#pragma once

#include "core/site.h"
#include "loss/policy_sum.h"

namespace arcweld::policy {

using Forward = PolicySum;

// A token's gradient, before the reduction's weight. At the token level it is its own `sequence`. No gradient goes
// through CISPO's ratio, so its tokens share none.
ARCWELD_INLINE float slope_of(const Objective& objective, const Sequence& sequence, bool is_shared, float logp,
                              const Sample& sample, float arriving) {
  const float own = arriving * objective.surrogate(sequence.log_ratio, logp, sample).slope;
  const float shared = objective.is_cispo ? own : sequence.slope;
  return objective.penalised(is_shared ? shared : own, arriving * Objective::divergence(logp, sample).slope);
}

struct Backward {
  Batch batch;
  Rows upstream;  // A reduced loss's one value has stride 0, so every token reads it.
  float* grad_logp;

  [[nodiscard]] ARCWELD_INLINE float gradient(int64_t index, float weight) const {
    const Objective& objective = batch.policy.objective;
    const Batch::Token token = batch.load(index);
    const float arriving = *upstream.row<float>(index);
    if (!batch.is_live(token)) return 0;
    const bool is_shared = batch.sequences.are_used;
    Sequence sequence{token.logp - token.sample.old_logp};
    if (is_shared) {
      const int64_t found = batch.sequences.find(index);
      if (found == Sequences::kNone) return 0;
      sequence = batch.sequences.each[found];
    }
    return weight * slope_of(objective, sequence, is_shared, token.logp, token.sample, arriving);
  }
};

// A sum over the unmasked tokens of one sequence, and their number.
using SequenceTotals = std::array<double, 2>;

ARCWELD_INLINE float mean(const SequenceTotals& totals) {
  return totals[1] > 0 ? static_cast<float>(totals[0] / totals[1]) : 0;
}

struct MeanLogRatio {
  Batch batch;

  [[nodiscard]] ARCWELD_INLINE SequenceTotals terms(int64_t /*sequence*/, int64_t index) const {
    const Batch::Token token = batch.load(index);
    return batch.is_live(token) ? SequenceTotals{token.logp - token.sample.old_logp, 1} : SequenceTotals{};
  }
  ARCWELD_INLINE void finish(int64_t sequence, const SequenceTotals& totals) const {
    batch.sequences.each[sequence] = {mean(totals)};
  }
};

// Every token's loss depends on every log-prob of its sequence, each through 1/n of the mean log-ratio.
struct SharedSlope {
  Batch batch;
  Rows upstream;

  [[nodiscard]] ARCWELD_INLINE SequenceTotals terms(int64_t sequence, int64_t index) const {
    const Batch::Token token = batch.load(index);
    const Term surrogate =
        batch.policy.objective.surrogate(batch.sequences.each[sequence].log_ratio, token.logp, token.sample);
    return batch.is_live(token) ? SequenceTotals{*upstream.row<float>(index) * surrogate.slope, 1} : SequenceTotals{};
  }
  ARCWELD_INLINE void finish(int64_t sequence, const SequenceTotals& totals) const {
    batch.sequences.each[sequence].slope = mean(totals);
  }
};

inline void take_sequences(Batch& batch, Arena& arena) {
  if (batch.sequences.count > 0) batch.sequences.each = arena.take<Sequence>(batch.sequences.count);
}

void run_cpu(Forward pass, Arena& arena, const Context& context);
void run_cpu(Backward pass, Arena& arena, const Context& context);

void run_cuda(Forward pass, Arena& arena, const Site& site);
void run_cuda(Backward pass, Arena& arena, const Site& site);

}  // namespace arcweld::policy
