#include "arcweld/decode/gated_delta.h"

#include <string>

#include <tvm/ffi/string.h>

#include "arcweld/detail/binding.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

using std::int64_t;
using tvm::ffi::String;

StateLayout to_layout(std::string_view op, const String& name) {
  if (name == "kv") return StateLayout::kKeyValue;
  if (name == "vk") return StateLayout::kValueKey;
  throw ValueError(std::string(op) + ": state_layout must be 'kv' or 'vk', but is '" + std::string(name) + "'");
}

DeltaRuleInputs delta_inputs(const Arguments& args, Tensor q, Tensor k, Tensor v, OptionalTensor slots,
                             OptionalTensor cu_seqlens) {
  return {args.view("q", q), args.view("k", k), args.view("v", v), args.view("slots", slots),
          args.view("cu_seqlens", cu_seqlens)};
}

DeltaRuleOutputs delta_outputs(const Arguments& args, Tensor out, Tensor state, OptionalTensor step_states) {
  return {args.view("out", out), args.view("state", state), args.view("step_states", step_states)};
}

void gated_delta_rule(int threads, bool force_portable, Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta,
                      Tensor state, const String& state_layout, OptionalTensor slots, OptionalTensor cu_seqlens,
                      std::optional<double> scale, bool l2norm, int64_t pad_slot, bool update_state,
                      OptionalTensor step_states, Tensor out) {
  constexpr std::string_view kName = "gated_delta_rule";
  const Arguments args(kName);
  const DeltaRuleInputs inputs = delta_inputs(args, q, k, v, slots, cu_seqlens);
  arcweld::gated_delta_rule(inputs, {args.view("log_decay", log_decay), args.view("beta", beta)},
                            to_layout(kName, state_layout), {scale, l2norm, pad_slot, update_state},
                            delta_outputs(args, out, state, step_states),
                            make_context(inputs.q.device(), threads, force_portable));
}

void gdn_decode(int threads, bool force_portable, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor a_log,
                Tensor dt_bias, double softplus_beta, double softplus_threshold, Tensor state,
                const String& state_layout, OptionalTensor slots, OptionalTensor cu_seqlens,
                std::optional<double> scale, bool l2norm, int64_t pad_slot, bool update_state,
                OptionalTensor step_states, Tensor out) {
  constexpr std::string_view kName = "gdn_decode";
  const Arguments args(kName);
  const DeltaRuleInputs inputs = delta_inputs(args, q, k, v, slots, cu_seqlens);
  const GdnGates gates{.a = args.view("a", a),
                       .b = args.view("b", b),
                       .a_log = args.view("A_log", a_log),
                       .dt_bias = args.view("dt_bias", dt_bias),
                       .softplus_beta = softplus_beta,
                       .softplus_threshold = softplus_threshold};
  arcweld::gdn_decode(inputs, gates, to_layout(kName, state_layout), {scale, l2norm, pad_slot, update_state},
                      delta_outputs(args, out, state, step_states),
                      make_context(inputs.q.device(), threads, force_portable));
}

void check_slots(const String& op, OptionalTensor slots, OptionalTensor cu_seqlens, int64_t batch, int64_t tokens,
                 int64_t pool_size, int64_t pad_slot) {
  const std::string_view name(op.data(), op.size());
  const Arguments args(name);
  detail::check_slots(name, args.view("slots", slots), args.view("cu_seqlens", cu_seqlens), batch, tokens, pool_size,
                      pad_slot);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(gated_delta_rule)
ARCWELD_BIND(gdn_decode)
ARCWELD_BIND(check_slots)
