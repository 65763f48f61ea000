// `gdn_decode` and `gated_delta_rule`: argument checks, and the choice of back end.
#include "linear_attention/gated_delta.h"

#include <algorithm>
#include <unordered_map>

#include "arcweld/detail/binding.h"
#include "core/bounds.h"
#include "linear_attention/delta_checks.h"

namespace arcweld {
namespace {

using delta::kMaxStates;
using delta::kMaxTokens;
using delta::Operand;
using delta::Problem;
using delta::require_distinct_elements;
using delta::Sequences;
using delta::States;

constexpr int64_t kMaxValueSize = 1024;

// Takes [B, T, heads, elements], [B, T, heads] or [heads].
Operand to_operand(const TensorView& tensor) {
  const Dims& strides = tensor.strides();
  if (tensor.rank() == 1) return {tensor.data(), tensor.dtype(), {0, 0, strides[0], 0}};
  return {tensor.data(), tensor.dtype(), {strides[0], strides[1], strides[2], tensor.rank() == 4 ? strides[3] : 0}};
}

States to_states(const MutableTensorView& tensor, StateLayout layout) {
  const Dims& strides = tensor.strides();
  const int last = tensor.rank() - 1;
  const bool is_kv = layout == StateLayout::kKeyValue;
  return {.data = tensor.mutable_data(),
          .strides = {strides[0], tensor.rank() == 5 ? strides[1] : 0, strides[last - 2],
                      strides[is_kv ? last - 1 : last], strides[is_kv ? last : last - 1]}};
}

Indices to_indices(const std::optional<TensorView>& tensor) { return tensor ? Indices::of(*tensor) : Indices{}; }

Sequences check_sequences(Checks& check, const std::optional<TensorView>& slots,
                          const std::optional<TensorView>& cu_seqlens, int64_t batch, int64_t tokens, int64_t pool_size,
                          int64_t pad_slot) {
  const int64_t count = cu_seqlens ? check_packing(check, *cu_seqlens, "q", batch) : batch;
  check.at_most("the number of sequences N", count, kMaxTokens);
  check.at_most("q's length T", tokens, kMaxTokens);
  if (slots) check.tensor("slots", *slots).index().shape({static_cast<int>(count)});
  if (!slots && count > pool_size) {
    check.fail("without slots, state must have a slot for each of the ", count, " sequences, but has ", pool_size);
  }
  return {.slots = to_indices(slots),
          .bounds = to_indices(cu_seqlens),
          .pool_size = pool_size,
          .pad_slot = pad_slot,
          .count = static_cast<int>(count),
          .tokens = static_cast<int>(tokens)};
}

// Reads the indices, which must be in host memory.
void check_indices(const Checks& check, const Sequences& sequences) {
  check_bounds(check, sequences.bounds, sequences.count, sequences.tokens);
  std::unordered_map<int64_t, int> owners;
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    const int64_t slot = sequences.slot(sequence);
    if (sequences.is_padding(slot) || sequences.span(sequence).is_empty()) continue;
    if (!sequences.has_state(slot)) {
      check.fail<IndexError>("slots must be below the pool's size (", sequences.pool_size, ") or equal pad_slot (",
                             sequences.pad_slot, "), but is ", slot, " for sequence ", sequence);
    }
    if (const auto [owner, is_new] = owners.emplace(slot, sequence); !is_new) {
      check.fail<IndexError>("slots must differ between live sequences, but is ", slot, " for sequences ",
                             owner->second, " and ", sequence);
    }
  }
}

void check_outputs(Checks& check, const DeltaRuleOutputs& outputs, const TensorView& v, StateLayout layout) {
  const Dim row = layout == StateLayout::kKeyValue ? "K" : "V";
  const Dim column = layout == StateLayout::kKeyValue ? "V" : "K";
  check.tensor("state", outputs.state).floating().shape({"slots", "HV", row, column});
  require_distinct_elements(check, "state", outputs.state);
  check.tensor("out", outputs.out).dtype_of("v", v).shape({"B", "T", "HV", "V"});
  require_distinct_elements(check, "out", outputs.out);
  if (!outputs.step_states) return;
  check.tensor("step_states", *outputs.step_states)
      .dtype_of("state", outputs.state)
      .shape({"N", "steps", "HV", row, column});
  require_distinct_elements(check, "step_states", *outputs.step_states);
}

// All but the gates.
Problem check_problem(Checks& check, const DeltaRuleInputs& inputs, StateLayout layout, const DeltaRuleOptions& options,
                      const DeltaRuleOutputs& outputs) {
  check.tensor("q", inputs.q).floating().shape({"B", "T", "H", "K"});
  check.tensor("k", inputs.k).floating().shape({"B", "T", "H", "K"});
  check.tensor("v", inputs.v).floating().shape({"B", "T", "HV", "V"});
  const int64_t key_size = inputs.q.shape()[3];
  const int64_t value_heads = inputs.v.shape()[2];
  const int64_t value_size = inputs.v.shape()[3];
  const int group_size = delta::check_groups(check, inputs.q.shape()[2], value_heads);
  check.at_most("q's head size K", key_size, delta::kMaxKeySize);
  check.at_most("v's head size V", value_size, kMaxValueSize);
  check_outputs(check, outputs, inputs.v, layout);

  const Sequences sequences = check_sequences(check, inputs.slots, inputs.cu_seqlens, inputs.q.shape()[0],
                                              inputs.q.shape()[1], outputs.state.shape()[0], options.pad_slot);
  check.at_most("the number of states N * HV", sequences.count * value_heads, kMaxStates);
  const std::optional<MutableTensorView>& steps = outputs.step_states;
  if (steps && steps->shape()[0] != sequences.count) {
    check.fail("step_states must have a row for each of the ", sequences.count, " sequences, but has shape ",
               to_string(steps->shape()));
  }

  return {.sequences = sequences,
          .value_heads = static_cast<int>(value_heads),
          .group_size = group_size,
          .key_size = static_cast<int>(key_size),
          .value_size = static_cast<int>(value_size),
          .steps = static_cast<int>(steps ? std::min(steps->shape()[1], kMaxTokens) : 0),
          .scale = delta::check_scale(check, options.scale, key_size),
          .l2norm = options.l2norm,
          .update_state = options.update_state,
          .layout = layout,
          .state_dtype = outputs.state.dtype(),
          .pool = to_states(outputs.state, layout),
          .step_states = steps ? to_states(*steps, layout) : States{},
          .inputs = {to_operand(inputs.k), to_operand(inputs.q), to_operand(inputs.v)},
          .out = to_operand(outputs.out)};
}

void run(const Checks& check, const Problem& problem, const TensorView& out, const Context& context) {
  const Site site = Site::of(out.device(), context);
  if (site.is_cpu()) check_indices(check, problem.sequences);
  if (out.numel() > 0) site.run(problem);
}

}  // namespace

void detail::check_slots(std::string_view op, const std::optional<TensorView>& slots,
                         const std::optional<TensorView>& cu_seqlens, int64_t batch, int64_t tokens, int64_t pool_size,
                         int64_t pad_slot) {
  Checks check(op);
  check_indices(check, check_sequences(check, slots, cu_seqlens, batch, tokens, pool_size, pad_slot));
}

void gated_delta_rule(const DeltaRuleInputs& inputs, const DeltaRuleGates& gates, StateLayout state_layout,
                      const DeltaRuleOptions& options, const DeltaRuleOutputs& outputs, const Context& context) {
  Checks check("gated_delta_rule");
  Problem problem = check_problem(check, inputs, state_layout, options, outputs);
  delta::check_gates(check, gates);
  problem.inputs[delta::kInputA] = to_operand(gates.log_decay);
  problem.inputs[delta::kInputB] = to_operand(gates.beta);
  run(check, problem, outputs.out, context);
}

void gdn_decode(const DeltaRuleInputs& inputs, const GdnGates& gates, StateLayout state_layout,
                const DeltaRuleOptions& options, const DeltaRuleOutputs& outputs, const Context& context) {
  Checks check("gdn_decode");
  Problem problem = check_problem(check, inputs, state_layout, options, outputs);
  problem.has_raw_gates = true;
  problem.softplus = delta::check_gates(check, gates);
  problem.inputs[delta::kInputA] = to_operand(gates.a);
  problem.inputs[delta::kInputB] = to_operand(gates.b);
  problem.inputs[delta::kInputALog] = to_operand(gates.a_log);
  problem.inputs[delta::kInputDtBias] = to_operand(gates.dt_bias);
  run(check, problem, outputs.out, context);
}

}  // namespace arcweld
