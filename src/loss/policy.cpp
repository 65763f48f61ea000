#include "loss/policy.h"

namespace arcweld::policy {

Policy check_policy(Checks& check, const PolicyInputs& inputs, const PolicyOptions& options) {
  const auto per_token = [&](std::string_view name, const std::optional<TensorView>& tensor) {
    if (!tensor) return Rows{};
    check.tensor(name, *tensor).dtype({DType::kFloat32}).shape({"..."});
    return Rows::of_scalars(*tensor);
  };
  const auto not_negative = [&](std::string_view name, double value) {
    if (std::isnan(value) || value < 0) check.fail(name, " must be at least 0, but is ", value);
    return value;
  };
  const bool is_cispo = options.clip == PolicyClip::kCispo;
  if (const auto dual_clip = options.dual_clip) {
    if (is_cispo) check.fail("dual_clip needs clip 'ppo', but clip is 'cispo'");
    if (std::isnan(*dual_clip) || *dual_clip <= 1) check.fail("dual_clip must be above 1, but is ", *dual_clip);
  }
  const auto lowest_ratio = static_cast<float>(1 - not_negative("eps_low", options.eps_low));
  const auto highest_ratio = static_cast<float>(1 + not_negative("eps_high", options.eps_high));
  const Objective objective{
      .lowest_ratio = lowest_ratio,
      .highest_ratio = highest_ratio,
      .dual_ratio = is_cispo ? highest_ratio : static_cast<float>(options.dual_clip.value_or(kInfinity)),
      .kl_coef = static_cast<float>(not_negative("kl_coef", options.kl_coef)),
      .is_cispo = is_cispo};
  if (std::isinf(objective.kl_coef)) check.fail("kl_coef must be finite, but is ", options.kl_coef);
  if (options.kl_coef != 0 && !inputs.ref_logp) {
    check.fail("kl_coef must be 0 without ref_logp, but is ", options.kl_coef);
  }
  return {.objective = objective,
          .old_logp = per_token("old_logp", inputs.old_logp),
          .advantages = per_token("advantages", inputs.advantages),
          .ref_logp = per_token("ref_logp", inputs.ref_logp),
          .weights = per_token("weights", inputs.weights),
          .has_reference = inputs.ref_logp.has_value()};
}

Results check_results(Checks& check, const PolicyOutputs& outputs, const Policy& policy,
                      const softmax::Reducer& reducer) {
  const auto metric = [&](std::string_view name, const std::optional<MutableTensorView>& tensor) -> float* {
    if (!tensor) return nullptr;
    check.tensor(name, *tensor).dtype({DType::kFloat32}).shape({});
    return static_cast<float*>(tensor->mutable_data());
  };
  softmax::check_loss(check, "loss", outputs.loss, reducer).contiguous();
  if (outputs.kl && !policy.has_reference) check.fail("kl must be left out when there is no ref_logp, but was given");
  return {.loss = static_cast<float*>(outputs.loss.mutable_data()),
          .clip_fraction = metric("clip_fraction", outputs.clip_fraction),
          .kl = metric("kl", outputs.kl),
          .weight = nullptr};
}

}  // namespace arcweld::policy
