// The groups of arguments that several ops declare.
#pragma once

#include "arcweld/activation.h"
#include "arcweld/decode/gated_delta.h"
#include "arcweld/head.h"
#include "arcweld/layer/rotary.h"
#include "arcweld/loss.h"
#include "arcweld/loss/policy.h"
#include "arcweld/moe/plan.h"
#include "arcweld/reduction.h"
#include "arcweld/softmax.h"
#include "call.h"

namespace arcweld::binding {

inline Activation activation_kind(const Call& call) {
  using enum Activation;
  return call.choice<Activation>("kind", {{"silu", kSilu},
                                          {"gelu", kGelu},
                                          {"gelu_tanh", kGeluTanh},
                                          {"relu", kRelu},
                                          {"squared_relu", kSquaredRelu},
                                          {"sigmoid", kSigmoid},
                                          {"identity", kIdentity}});
}

inline GateKind gate_kind(const Call& call) {
  if (!call.has("alpha")) return activation_kind(call);
  const auto number = [&](std::string_view name) {
    return static_cast<float>(call.optional_number(name).value_or(Swiglu::kNoLimit));
  };
  return Swiglu{.alpha = number("alpha"),
                .gate_limit = number("gate_limit"),
                .activation_limit = number("activation_limit"),
                .up_limit = number("up_limit"),
                .up_offset = number("up_offset")};
}

inline RotaryAngles angles(const Call& call) {
  return {.cos = call.tensor("cos"),
          .sin = call.tensor("sin"),
          .positions = call.optional_tensor("positions"),
          .pairing = call.flag("interleaved") ? RotaryPairing::kInterleaved : RotaryPairing::kHalves};
}

inline ExpertRows expert_rows(const Call& call) {
  return {.begins = call.tensor("begins"), .ends = call.tensor("ends")};
}

inline MoePlan plan(const Call& call) { return {.rows = call.tensor("rows"), .experts = expert_rows(call)}; }

inline LogitOptions logit_options(const Call& call) {
  return {.temperature = call.number("temperature"),
          .logit_scale = call.number("logit_scale"),
          .softcap = call.optional_number("softcap"),
          .ignore_index = call.integer("ignore_index"),
          .temperatures = call.optional_tensor("temperatures")};
}

inline TokenStats token_results(const Call& call) {
  return {.logp = call.tensor("logp"),
          .lse = call.optional_tensor("lse"),
          .entropy = call.optional_tensor("entropy"),
          .argmax = call.optional_tensor("argmax")};
}

inline TokenStatsGradients token_upstream(const Call& call) {
  return {.logp = call.optional_tensor("grad_logp"),
          .lse = call.optional_tensor("grad_lse"),
          .entropy = call.optional_tensor("grad_entropy")};
}

inline CrossEntropyOptions cross_entropy_options(const Call& call) {
  return {.label_smoothing = call.number("label_smoothing"),
          .z_loss = call.number("z_loss"),
          .class_weight = call.optional_tensor("class_weight")};
}

inline DistillOptions::Kind distill_kind(const Call& call) {
  using enum DistillOptions::Kind;
  return call.choice<DistillOptions::Kind>(
      "kind",
      {{"cross_entropy", kCrossEntropy}, {"forward_kl", kForwardKl}, {"reverse_kl", kReverseKl}, {"jsd", kJsd}});
}

inline std::optional<VocabRange> vocab_range(const Call& call) {
  if (!call.has("vocab_size")) return std::nullopt;
  return VocabRange{.start = call.integer("vocab_start"), .vocab_size = call.integer("vocab_size")};
}

// Of a forward pass, which is called with one of the two tensors.
inline std::optional<VocabShard> shard(const Call& call) {
  const std::optional<VocabRange> range = vocab_range(call);
  if (!range) return std::nullopt;
  return VocabShard{.range = *range, .own = call.optional_tensor("own"), .gathered = call.optional_tensor("gathered")};
}

inline HeadGradients head_gradients(const Call& call) {
  return {.hidden = call.optional_tensor("grad_hidden"),
          .weight = call.optional_tensor("grad_weight"),
          .bias = call.optional_tensor("grad_bias"),
          .accumulate = call.flag("accumulate")};
}

inline ReductionOptions reduction(const Call& call) {
  using enum Reduction;
  ReductionOptions options{.kind =
                               call.choice<Reduction>("reduction", {{"none", kNone}, {"sum", kSum}, {"mean", kMean}})};
  if (call.has("divisor")) options.divisor = call.number("divisor");
  if (call.has("divisor_tensor")) options.divisor = call.tensor("divisor_tensor");
  return options;
}

inline PolicyInputs policy_inputs(const Call& call) {
  return {.old_logp = call.tensor("old_logp"),
          .advantages = call.tensor("advantages"),
          .ref_logp = call.optional_tensor("ref_logp"),
          .weights = call.optional_tensor("weights")};
}

inline PolicyOptions policy_options(const Call& call) {
  return {.eps_low = call.number("eps_low"),
          .eps_high = call.number("eps_high"),
          .kl_coef = call.number("kl_coef"),
          .clip = call.choice<PolicyClip>("clip", {{"ppo", PolicyClip::kPpo}, {"cispo", PolicyClip::kCispo}}),
          .dual_clip = call.optional_number("dual_clip")};
}

inline PolicyOutputs policy_outputs(const Call& call) {
  return {.loss = call.tensor("loss"), .clip_fraction = call.tensor("clip_fraction"), .kl = call.optional_tensor("kl")};
}

inline StateLayout state_layout(const Call& call) {
  return call.choice<StateLayout>("state_layout", {{"kv", StateLayout::kKeyValue}, {"vk", StateLayout::kValueKey}});
}

}  // namespace arcweld::binding
