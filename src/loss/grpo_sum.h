// GRPO's loss and metrics, from the terms that the row kernels leave for each token.
#pragma once

#include "loss/policy_sum.h"

namespace arcweld::loss {

// All 0 for a masked token.
struct alignas(16) GrpoTerms {
  float loss = 0;
  float kl = 0;
  int is_live = 0;
  int is_clipped = 0;
};

// A `Sum` of row_sums.h.
struct GrpoSum {
  using Totals = policy::PolicySum::Totals;
  static constexpr int kThreads = 512;
  static constexpr int kUnroll = 8;

  softmax::Reducer reducer;
  const GrpoTerms* tokens;
  policy::Results results;

  [[nodiscard]] ARCWELD_INLINE GrpoTerms load(int64_t token) const { return tokens[token]; }
  [[nodiscard]] ARCWELD_INLINE static Totals terms(int64_t /*token*/, const GrpoTerms& token) {
    return {token.loss, token.is_live != 0 ? 1.0 : 0.0, token.is_clipped != 0 ? 1.0 : 0.0, token.kl};
  }
  ARCWELD_INLINE void finish(const Totals& totals) const { policy::write_results(totals, reducer, results); }
};

}  // namespace arcweld::loss
