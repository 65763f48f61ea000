#include "arcweld/decode/topk.h"

#include "arcweld/detail/binding.h"
#include "call.h"

namespace arcweld::binding {
namespace {

BlockTopkInputs inputs(const Call& call) {
  return {.score = call.tensor("score"),
          .seq_lens = call.tensor("seq_lens"),
          .block_size = call.integer("block_size"),
          .k = call.integer("k")};
}

void select_ids(Call& call) { block_topk(inputs(call), call.tensor("out"), call.context()); }

void select_pages(Call& call) {
  block_topk_pages(inputs(call),
                   {.req_to_token = call.tensor("req_to_token"),
                    .slot_ids = call.tensor("slot_ids"),
                    .page_size = call.integer("page_size")},
                   {.page_table = call.tensor("page_table"), .lengths = call.tensor("lengths")}, call.context());
}

void check(Call& call) {
  detail::check_topk_indices(call.op(), call.tensor("seq_lens"), call.optional_tensor("slot_ids"),
                             call.integer("requests"));
}

const Exports kExports{{"block_topk", select_ids}, {"block_topk_pages", select_pages}, {"check_topk_indices", check}};

}  // namespace
}  // namespace arcweld::binding
