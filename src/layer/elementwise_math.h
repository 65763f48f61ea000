// What the elementwise machinery can compute for one element.
#pragma once

#include <array>

#include "core/gating.h"

namespace arcweld::elementwise {

// With inputs -> outputs, in the order of a problem's operands.
enum class Operation : std::uint8_t {
  kFill,              // -> out
  kCopy,              // x -> out
  kAdd,               // a, b -> out
  kActivate,          // x -> out
  kActivateBackward,  // x, grad_out -> grad_x
  kGate,              // gate, up -> out
  kGateBackward,      // gate, up, grad_out -> grad_gate, grad_up
  kGateBothWays,      // gate, up, grad_out -> grad_gate, grad_up, out
};

struct Formula {
  Operation operation;
  Gating gating{};  // Without a gate, only its `kind` counts.
  float constant = 0;
};

constexpr bool has_kinds(Operation operation) { return operation >= Operation::kActivate; }

constexpr bool has_gate(Operation operation) { return operation >= Operation::kGate; }

constexpr int input_count(Operation operation) {
  using enum Operation;
  if (operation == kFill) return 0;
  if (operation == kCopy || operation == kActivate) return 1;
  return operation >= kGateBackward ? 3 : 2;
}

constexpr int output_count(Operation operation) {
  if (operation == Operation::kGateBothWays) return 3;
  return operation == Operation::kGateBackward ? 2 : 1;
}

constexpr int operand_count(Operation operation) { return input_count(operation) + output_count(operation); }

// `kind` is from `with_kind`.
template <Operation kOperation, class Kind>
ARCWELD_INLINE std::array<float, output_count(kOperation)> evaluate(
    [[maybe_unused]] const Kind& kind, [[maybe_unused]] const std::array<float, input_count(kOperation)>& x,
    [[maybe_unused]] float constant) {
  using enum Operation;
  if constexpr (kOperation == kFill) {
    return {constant};
  } else if constexpr (kOperation == kCopy) {
    return {x[0]};
  } else if constexpr (kOperation == kAdd) {
    return {x[0] + x[1]};
  } else if constexpr (kOperation == kActivate) {
    return {activate<Kind::value>(x[0])};
  } else if constexpr (kOperation == kActivateBackward) {
    return {activation_slope<Kind::value>(x[0]) * x[1]};
  } else if constexpr (kOperation == kGate) {
    return {gated(kind, x[0], x[1])};
  } else if constexpr (kOperation == kGateBackward) {
    const auto [opened, opened_slope, up, up_slope] = gate_factors(kind, x[0], x[1]);
    return {opened_slope * up * x[2], opened * up_slope * x[2]};
  } else {
    const auto [grad_gate, grad_up] = evaluate<kGateBackward>(kind, x, constant);
    return {grad_gate, grad_up, gated(kind, x[0], x[1])};
  }
}

// `with_gating`, but with only the kinds that the operation has.
template <Operation kOperation, class Visit>
ARCWELD_INLINE void with_kind([[maybe_unused]] const Gating& gating, const Visit& visit) {
  if constexpr (has_gate(kOperation)) {
    with_gating(gating, visit);
  } else if constexpr (has_kinds(kOperation)) {
    with_activation(gating.kind, visit);
  } else {
    visit(ActivationTag<Activation::kIdentity>{});
  }
}

template <Operation kOperation>
using OperationTag = std::integral_constant<Operation, kOperation>;

template <class Visit>
inline __attribute__((always_inline)) void with_operation(Operation operation, const Visit& visit) {
  using enum Operation;
  if (operation == kFill) return visit(OperationTag<kFill>{});
  if (operation == kCopy) return visit(OperationTag<kCopy>{});
  if (operation == kAdd) return visit(OperationTag<kAdd>{});
  if (operation == kActivate) return visit(OperationTag<kActivate>{});
  if (operation == kActivateBackward) return visit(OperationTag<kActivateBackward>{});
  if (operation == kGate) return visit(OperationTag<kGate>{});
  if (operation == kGateBackward) return visit(OperationTag<kGateBackward>{});
  return visit(OperationTag<kGateBothWays>{});
}

}  // namespace arcweld::elementwise
