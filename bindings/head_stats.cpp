#include "arcweld/detail/head_stats.h"

#include "head_arguments.h"

namespace arcweld::binding {
namespace {

TokenLists lists(const Call& call) {
  return {.ids = call.optional_tensor("ids"), .support = call.optional_tensor("support")};
}

void forward(Call& call) {
  const FullTokenStats outputs{.tokens = token_results(call),
                               .ids_logp = call.optional_tensor("ids_logp"),
                               .top_ids = call.optional_tensor("top_ids"),
                               .top_logp = call.optional_tensor("top_logp"),
                               .mean_logit = call.optional_tensor("mean_logit"),
                               .collision = call.optional_tensor("collision")};
  call.run_in_workspace(linear_token_stats_full_workspace_bytes, linear_token_stats_full, head_inputs(call),
                        lists(call), logit_options(call),
                        FullHeadState{head_state(call, shard(call)), call.tensor("scores")}, outputs);
}

void backward(Call& call) {
  const FullTokenStatsGradients upstream{.tokens = token_upstream(call),
                                         .ids_logp = call.optional_tensor("grad_ids_logp"),
                                         .top_logp = call.optional_tensor("grad_top_logp"),
                                         .top_ids = call.optional_tensor("top_ids")};
  call.run_in_workspace(linear_token_stats_full_backward_workspace_bytes, linear_token_stats_full_backward,
                        head_inputs(call), lists(call), logit_options(call),
                        FullHeadState{head_backward_state(call), call.tensor("scores")}, upstream,
                        head_gradients(call));
}

void check(Call& call) {
  detail::check_token_lists(call.tensor("target"), lists(call), {.ignore_index = call.integer("ignore_index")},
                            call.integer("vocab"));
}

const Exports kExports{
    {"linear_token_stats_full", forward}, {"linear_token_stats_full_backward", backward}, {"check_token_lists", check}};

}  // namespace
}  // namespace arcweld::binding
