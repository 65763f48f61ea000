// The policy loss and its metrics, as one sum over the tokens.
#pragma once

#include "loss/policy.h"
#include "loss/sequences.h"
#include "softmax/row_sums.h"

namespace arcweld::policy {

// Everything that one token's loss depends on.
struct Batch {
  struct Token {
    uint64_t flag;
    float logp;
    Sample sample;
  };

  Policy policy;
  softmax::Reducer reducer;
  Rows logp;
  Sequences sequences{};

  [[nodiscard]] ARCWELD_INLINE Token load(int64_t token) const {
    return {reducer.live.load(token), *logp.row<float>(token), policy[token]};
  }
  [[nodiscard]] ARCWELD_INLINE bool is_live(const Token& token) const { return reducer.live.is_live(token.flag); }
};

ARCWELD_INLINE void write_results(const std::array<double, 4>& totals, const softmax::Reducer& reducer,
                                  const Results& results) {
  const auto [loss, live, clipped, kl] = totals;
  const float weight = reducer.weight(live);
  const double share = live > 0 ? 1 / live : 0;
  if (reducer.reduces()) *results.loss = static_cast<float>(loss * weight);
  if (results.clip_fraction != nullptr) *results.clip_fraction = static_cast<float>(clipped * share);
  if (results.kl != nullptr) *results.kl = static_cast<float>(kl * share);
  if (results.weight != nullptr) *results.weight = weight;
}

// A `Sum` of row_sums.h. A token takes a few hundred instructions, so its blocks are small and many.
struct PolicySum {
  using Totals = std::array<double, 4>;
  static constexpr int kThreads = 256;
  static constexpr int kUnroll = 1;

  Batch batch;
  Results results;
  float* masked_logp = nullptr;  // The log-probs again, with 0 for masked tokens. May be null.

  [[nodiscard]] ARCWELD_INLINE Batch::Token load(int64_t token) const { return batch.load(token); }

  [[nodiscard]] ARCWELD_INLINE Totals terms(int64_t index, const Batch::Token& token) const {
    const Objective& objective = batch.policy.objective;
    const float log_ratio =
        batch.sequences.are_used ? batch.sequences.of_token(index).log_ratio : token.logp - token.sample.old_logp;
    const Term surrogate = objective.surrogate(log_ratio, token.logp, token.sample);
    const float kl = batch.policy.has_reference ? Objective::divergence(token.logp, token.sample).value : 0;
    const float loss = objective.penalised(surrogate.value, kl);

    const bool is_live = batch.is_live(token);
    if (!batch.reducer.reduces()) results.loss[index] = is_live ? loss : 0;
    if (masked_logp != nullptr) masked_logp[index] = is_live ? token.logp : 0;
    return is_live ? Totals{loss, 1, surrogate.is_clipped ? 1.0 : 0.0, kl} : Totals{};
  }

  ARCWELD_INLINE void finish(const Totals& totals) const { write_results(totals, batch.reducer, results); }
};

}  // namespace arcweld::policy
