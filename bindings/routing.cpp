#include "arcweld/moe/routing.h"

#include <tvm/ffi/string.h>

#include "arcweld/detail/moe.h"
#include "convert.h"
#include "moe_plan.h"

namespace arcweld::binding {
namespace {

using std::int64_t;

int64_t moe_plan(OptionalTensor workspace, int threads, bool force_portable, Tensor expert_ids, int64_t num_experts,
                 int64_t pad_to, Tensor rows, Tensor begins, Tensor ends) {
  const Arguments args("moe_plan");
  const MoeRouting routing{args.view("expert_ids", expert_ids), num_experts, pad_to};
  return measure_or_run(workspace, make_context(routing.expert_ids.device(), threads, force_portable),
                        moe_plan_workspace_bytes, arcweld::moe_plan, routing, args.view("rows", rows),
                        args.view("begins", begins), args.view("ends", ends));
}

void moe_plan_from_counts(int threads, bool force_portable, Tensor counts, int64_t num_rows, Tensor begins,
                          Tensor ends) {
  const Arguments args("MoePlan.from_counts");
  const TensorView input = args.view("counts", counts);
  arcweld::moe_plan_from_counts(input, num_rows, args.view("begins", begins), args.view("ends", ends),
                                make_context(input.device(), threads, force_portable));
}

void check_plan(const tvm::ffi::String& op, OptionalTensor rows, Tensor begins, Tensor ends, int64_t num_rows) {
  const Arguments args({op.data(), op.size()});
  detail::check_plan(args.op(), args.view("plan.rows", rows), to_expert_rows(args, begins, ends), num_rows);
}

void moe_dispatch(int threads, bool force_portable, Tensor x, Tensor rows, Tensor begins, Tensor ends, Tensor out) {
  const Arguments args("moe_dispatch");
  const TensorView input = args.view("x", x);
  arcweld::moe_dispatch(input, to_plan(args, rows, begins, ends), args.view("out", out),
                        make_context(input.device(), threads, force_portable));
}

void moe_dispatch_backward(int threads, bool force_portable, Tensor grad_out, Tensor rows, Tensor begins, Tensor ends,
                           Tensor grad_x) {
  const Arguments args("moe_dispatch_backward");
  const TensorView input = args.view("grad_out", grad_out);
  arcweld::moe_dispatch_backward(input, to_plan(args, rows, begins, ends), args.view("grad_x", grad_x),
                                 make_context(input.device(), threads, force_portable));
}

void moe_combine(int threads, bool force_portable, Tensor y, Tensor weights, Tensor rows, Tensor begins, Tensor ends,
                 Tensor out) {
  const Arguments args("moe_combine");
  const TensorView input = args.view("y", y);
  arcweld::moe_combine(input, args.view("weights", weights), to_plan(args, rows, begins, ends), args.view("out", out),
                       make_context(input.device(), threads, force_portable));
}

void moe_combine_backward(int threads, bool force_portable, Tensor y, Tensor weights, Tensor rows, Tensor begins,
                          Tensor ends, Tensor grad_out, OptionalTensor grad_y, OptionalTensor grad_weights) {
  const Arguments args("moe_combine_backward");
  const TensorView input = args.view("y", y);
  arcweld::moe_combine_backward(input, args.view("weights", weights), to_plan(args, rows, begins, ends),
                                args.view("grad_out", grad_out),
                                {.y = args.view("grad_y", grad_y), .weights = args.view("grad_weights", grad_weights)},
                                make_context(input.device(), threads, force_portable));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(moe_plan)
ARCWELD_BIND(moe_plan_from_counts)
ARCWELD_BIND(check_plan)
ARCWELD_BIND(moe_dispatch)
ARCWELD_BIND(moe_dispatch_backward)
ARCWELD_BIND(moe_combine)
ARCWELD_BIND(moe_combine_backward)
