// What `policy_loss` and `grpo_loss` share: their checked inputs and results.
#pragma once

#include "arcweld/loss/policy.h"
#include "core/checks.h"
#include "loss/policy_math.h"
#include "softmax/reduction.h"

namespace arcweld::policy {

struct Policy {
  Objective objective;
  // All fp32. The data of the last two is null if they weren't given.
  Rows old_logp;
  Rows advantages;
  Rows ref_logp;
  Rows weights;
  bool has_reference;

  [[nodiscard]] ARCWELD_INLINE Sample operator[](int64_t token) const {
    const auto read = [&](const Rows& rows, float otherwise) {
      return rows.data == nullptr ? otherwise : *rows.row<float>(token);
    };
    return {read(old_logp, 0), read(advantages, 0), read(ref_logp, 0), read(weights, 1)};
  }
};

struct Results {
  float* loss;           // One for each token, unless the loss is reduced.
  float* clip_fraction;  // May be null.
  float* kl;             // May be null.
  float* weight;         // The reduction's. May be null.
};

// In both, `check` knows the tokens' shape as "...".
Policy check_policy(Checks& check, const PolicyInputs& inputs, const PolicyOptions& options);
Results check_results(Checks& check, const PolicyOutputs& outputs, const Policy& policy,
                      const softmax::Reducer& reducer);

}  // namespace arcweld::policy
