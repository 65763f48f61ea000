// What `policy_loss` hands to its back ends, and the steps that they share.
#pragma once

#include "core/site.h"
#include "loss/policy_sum.h"

namespace arcweld::policy {

using Forward = PolicySum;

struct Backward {
  Batch batch;
  Rows upstream;  // A reduced loss's one value has stride 0, so every token reads it.
  float* grad_logp;

  [[nodiscard]] ARCWELD_INLINE float gradient(int64_t index, float weight) const {
    const Objective& objective = batch.policy.objective;
    const Batch::Token token = batch.load(index);
    const float arriving = *upstream.row<float>(index);
    if (!batch.is_live(token)) return 0;
    if (batch.sequences.each == nullptr) return weight * arriving * objective.slope(token.logp, token.sample);
    return weight * objective.penalised(batch.sequences.of_token(index).slope,
                                        arriving * Objective::divergence(token.logp, token.sample).slope);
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
    batch.sequences.each[sequence].log_ratio = mean(totals);
  }
};

// Every token's loss depends on every log-prob of its sequence, each through 1/n of the mean log-ratio.
struct SharedSlope {
  Batch batch;
  Rows upstream;

  [[nodiscard]] ARCWELD_INLINE SequenceTotals terms(int64_t sequence, int64_t index) const {
    const Batch::Token token = batch.load(index);
    const Term surrogate = batch.policy.objective.surrogate(batch.sequences.each[sequence].log_ratio, token.sample);
    return batch.is_live(token) ? SequenceTotals{*upstream.row<float>(index) * surrogate.slope, 1} : SequenceTotals{};
  }
  ARCWELD_INLINE void finish(int64_t sequence, const SequenceTotals& totals) const {
    batch.sequences.each[sequence].slope = mean(totals);
  }
};

// At the token level there are no sequences, and `each` stays null.
inline void take_sequences(Batch& batch, Arena& arena) {
  if (batch.sequences.count > 0) batch.sequences.each = arena.take<Sequence>(batch.sequences.count);
}

void run_cpu(Forward pass, Arena& arena, const Context& context);
void run_cpu(Backward pass, Arena& arena, const Context& context);

void run_cuda(Forward pass, Arena& arena, const Site& site);
void run_cuda(Backward pass, Arena& arena, const Site& site);

}  // namespace arcweld::policy
