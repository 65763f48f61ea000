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
    return {.old_logp = *old_logp.row<float>(token),
            .advantage = *advantages.row<float>(token),
            .ref_logp = has_reference ? *ref_logp.row<float>(token) : 0,
            .weight = weights.data == nullptr ? 1 : *weights.row<float>(token)};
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
