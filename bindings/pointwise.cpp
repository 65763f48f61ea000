#include "arcweld/detail/pointwise.h"

#include "shared.h"

namespace arcweld::binding {
namespace {

void plain_forward(Call& call) {
  activation(call.tensor("x"), activation_kind(call), call.tensor("out"), call.context());
}

void plain_backward(Call& call) {
  activation_backward(call.tensor("x"), activation_kind(call), call.tensor("grad_out"), call.tensor("grad_x"),
                      call.context());
}

template <auto kReadKind>
void gated_forward(Call& call) {
  gated_activation(call.tensor("gate"), call.optional_tensor("up"), kReadKind(call), call.tensor("out"),
                   call.context());
}

template <auto kReadKind>
void gated_backward(Call& call) {
  gated_activation_backward(call.tensor("gate"), call.optional_tensor("up"), kReadKind(call), call.tensor("grad_out"),
                            {.gate = call.optional_tensor("grad_gate"), .up = call.optional_tensor("grad_up")},
                            call.context());
}

void gated_both_ways(Call& call) {
  detail::gated_activation_both_ways(call.tensor("gate"), call.tensor("up"), gate_kind(call), call.tensor("grad_out"),
                                     call.tensor("grad_gate"), call.tensor("grad_up"), call.tensor("out"),
                                     call.context());
}

void write_copy(Call& call) { copy(call.tensor("x"), call.tensor("out"), call.context()); }

void write_value(Call& call) { fill(static_cast<float>(call.number("value")), call.tensor("out"), call.context()); }

void write_sum(Call& call) { add(call.tensor("a"), call.tensor("b"), call.tensor("out"), call.context()); }

const Exports kExports{{"activation", plain_forward},
                       {"activation_backward", plain_backward},
                       {"gated_activation", gated_forward<activation_kind>},
                       {"gated_activation_backward", gated_backward<activation_kind>},
                       {"gated_activation_swiglu", gated_forward<gate_kind>},
                       {"gated_activation_swiglu_backward", gated_backward<gate_kind>},
                       {"gated_activation_both_ways", gated_both_ways},
                       {"copy_", write_copy},
                       {"fill_", write_value},
                       {"add", write_sum}};

}  // namespace
}  // namespace arcweld::binding
