#include "arcweld/decode/topk.h"

#include <tvm/ffi/string.h>

#include "arcweld/detail/binding.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

using std::int64_t;

void block_topk(int threads, bool force_portable, Tensor score, Tensor seq_lens, int64_t block_size, int64_t k,
                Tensor out) {
  const Arguments args("block_topk");
  const BlockTopkInputs inputs{args.view("score", score), args.view("seq_lens", seq_lens), block_size, k};
  arcweld::block_topk(inputs, args.view("out", out), make_context(inputs.score.device(), threads, force_portable));
}

void block_topk_pages(int threads, bool force_portable, Tensor score, Tensor seq_lens, Tensor req_to_token,
                      Tensor slot_ids, int64_t block_size, int64_t k, int64_t page_size, Tensor page_table,
                      Tensor lengths) {
  const Arguments args("block_topk_pages");
  const BlockTopkInputs inputs{args.view("score", score), args.view("seq_lens", seq_lens), block_size, k};
  arcweld::block_topk_pages(inputs,
                            {args.view("req_to_token", req_to_token), args.view("slot_ids", slot_ids), page_size},
                            {args.view("page_table", page_table), args.view("lengths", lengths)},
                            make_context(inputs.score.device(), threads, force_portable));
}

void check_topk_indices(const tvm::ffi::String& op, Tensor seq_lens, OptionalTensor slot_ids, int64_t requests) {
  const std::string_view name(op.data(), op.size());
  const Arguments args(name);
  detail::check_topk_indices(name, args.view("seq_lens", seq_lens), args.view("slot_ids", slot_ids), requests);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(block_topk)
ARCWELD_BIND(block_topk_pages)
ARCWELD_BIND(check_topk_indices)
