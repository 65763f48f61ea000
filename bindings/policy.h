// The arguments that `policy_loss` and `grpo_loss` share, as `_policy.py` passes them.
#pragma once

#include "arcweld/loss/policy.h"
#include "convert.h"

namespace arcweld::binding {

inline PolicyInputs to_policy_inputs(const Arguments& args, const Tensor& old_logp, const Tensor& advantages,
                                     const OptionalTensor& ref_logp, const OptionalTensor& weights) {
  return {args.view("old_logp", old_logp), args.view("advantages", advantages), args.view("ref_logp", ref_logp),
          args.view("weights", weights)};
}

inline PolicyOutputs to_policy_outputs(const Arguments& args, const Tensor& loss, const OptionalTensor& clip_fraction,
                                       const OptionalTensor& kl) {
  return {args.view("loss", loss), args.view("clip_fraction", clip_fraction), args.view("kl", kl)};
}

}  // namespace arcweld::binding
