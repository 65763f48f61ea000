#include "arcweld/moe/routing.h"

#include "arcweld/detail/moe.h"
#include "shared.h"

namespace arcweld::binding {
namespace {

void plan_from_ids(Call& call) {
  call.run_in_workspace(moe_plan_workspace_bytes, moe_plan,
                        MoeRouting{.expert_ids = call.tensor("expert_ids"),
                                   .num_experts = call.integer("num_experts"),
                                   .pad_to = call.integer("pad_to")},
                        call.tensor("rows"), call.tensor("begins"), call.tensor("ends"));
}

void plan_from_counts(Call& call) {
  moe_plan_from_counts(call.tensor("counts"), call.integer("num_rows"), call.tensor("begins"), call.tensor("ends"),
                       call.context());
}

void check(Call& call) {
  detail::check_plan(call.op(), call.optional_tensor("rows"), expert_rows(call), call.integer("num_rows"));
}

void dispatch_forward(Call& call) { moe_dispatch(call.tensor("x"), plan(call), call.tensor("out"), call.context()); }

void dispatch_backward(Call& call) {
  moe_dispatch_backward(call.tensor("grad_out"), plan(call), call.tensor("grad_x"), call.context());
}

void combine_forward(Call& call) {
  moe_combine(call.tensor("y"), call.tensor("weights"), plan(call), call.tensor("out"), call.context());
}

void combine_backward(Call& call) {
  moe_combine_backward(call.tensor("y"), call.tensor("weights"), plan(call), call.tensor("grad_out"),
                       {.y = call.optional_tensor("grad_y"), .weights = call.optional_tensor("grad_weights")},
                       call.context());
}

const Exports kExports{{"moe_plan", plan_from_ids},
                       {"moe_plan_from_counts", plan_from_counts},
                       {"check_plan", check},
                       {"moe_dispatch", dispatch_forward},
                       {"moe_dispatch_backward", dispatch_backward},
                       {"moe_combine", combine_forward},
                       {"moe_combine_backward", combine_backward}};

}  // namespace
}  // namespace arcweld::binding
