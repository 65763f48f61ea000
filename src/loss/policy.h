// What `policy_loss` and `grpo_loss` share: their checked inputs and results.
#pragma once

#include "arcweld/loss/policy.h"
#include "core/checks.h"
#include "loss/policy_math.h"
#include "softmax/reduction.h"

namespace arcweld::policy {

struct CopyAtOnce {
  ARCWELD_INLINE void operator()(float& field, const float* source) const { field = *source; }
};

struct Policy {
  Objective objective;
  // All fp32. The data of the last two is null if they weren't given.
  Rows old_logp;
  Rows advantages;
  Rows ref_logp;
  Rows weights;
  bool has_reference;

  // Fills `sample` by `copy(field, source)`, which may be asynchronous.
  template <class Copy>
  ARCWELD_INLINE void read(int64_t token, Sample& sample, const Copy& copy) const {
    const auto fill = [&](float& field, const Rows& rows, float otherwise) {
      if (rows.data != nullptr) return copy(field, rows.row<float>(token));
      field = otherwise;
    };
    fill(sample.old_logp, old_logp, 0);
    fill(sample.advantage, advantages, 0);
    fill(sample.ref_logp, ref_logp, 0);
    fill(sample.weight, weights, 1);
  }

  [[nodiscard]] ARCWELD_INLINE Sample operator[](int64_t token) const {
    Sample sample;
    read(token, sample, CopyAtOnce{});
    return sample;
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
