#include "arcweld/decode/gated_delta.h"

#include "arcweld/detail/binding.h"
#include "shared.h"

namespace arcweld::binding {
namespace {

DeltaRuleInputs inputs(const Call& call) {
  return {.q = call.tensor("q"),
          .k = call.tensor("k"),
          .v = call.tensor("v"),
          .slots = call.optional_tensor("slots"),
          .cu_seqlens = call.optional_tensor("cu_seqlens")};
}

DeltaRuleOptions options(const Call& call) {
  return {.scale = call.optional_number("scale"),
          .l2norm = call.flag("l2norm"),
          .pad_slot = call.integer("pad_slot"),
          .update_state = call.flag("update_state")};
}

DeltaRuleOutputs outputs(const Call& call) {
  return {.out = call.tensor("out"), .state = call.tensor("state"), .step_states = call.optional_tensor("step_states")};
}

void with_given_gates(Call& call) {
  gated_delta_rule(inputs(call), {.log_decay = call.tensor("log_decay"), .beta = call.tensor("beta")},
                   state_layout(call), options(call), outputs(call), call.context());
}

void with_qwen_gates(Call& call) {
  const GdnGates gates{.a = call.tensor("a"),
                       .b = call.tensor("b"),
                       .a_log = call.tensor("A_log"),
                       .dt_bias = call.tensor("dt_bias"),
                       .softplus_beta = call.number("softplus_beta"),
                       .softplus_threshold = call.number("softplus_threshold")};
  gdn_decode(inputs(call), gates, state_layout(call), options(call), outputs(call), call.context());
}

void check(Call& call) {
  detail::check_slots(call.op(), call.optional_tensor("slots"), call.optional_tensor("cu_seqlens"),
                      call.integer("batch"), call.integer("tokens"), call.integer("pool_size"),
                      call.integer("pad_slot"));
}

const Exports kExports{{"gated_delta_rule", with_given_gates}, {"gdn_decode", with_qwen_gates}, {"check_slots", check}};

}  // namespace
}  // namespace arcweld::binding
