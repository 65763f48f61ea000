// Dispatch and combine: argument checks, and the choice of back end.
#include "moe/routing.h"

#include <algorithm>

#include "arcweld/detail/moe.h"
#include "arcweld/moe/routing.h"
#include "core/checks.h"
#include "moe/plan.h"

namespace arcweld {
namespace {

// Checks an input that is [num_rows, H], and the plan against it.
moe::Slots checked_slots(Checks& check, const MoePlan& plan, std::string_view name, const TensorView& matrix) {
  check.tensor(name, matrix).floating().shape({"num_rows", "H"});
  check.at_most("the width H", matrix.shape()[1], moe::kMostWidth);
  return moe::checked_slots(check, plan, matrix.shape()[0]);
}

}  // namespace

moe::Slots moe::checked_slots(Checks& check, const MoePlan& plan, int64_t num_rows) {
  check.tensor("plan.rows", plan.rows).dtype({DType::kInt32}).shape({"...", "k"}).contiguous();
  const Rows tokens = Rows::of_vectors(plan.rows);
  check.at_most("the number of slots", std::max({tokens.count, tokens.width, plan.rows.numel()}), moe::kMostSlots);
  const moe::Slots slots{.rows = static_cast<const int*>(plan.rows.data()),
                         .tokens = static_cast<int>(tokens.count),
                         .per_token = static_cast<int>(tokens.width),
                         .groups = moe::Groups::checked(check, plan.experts, num_rows)};
  if (plan.rows.device().is_cuda()) return slots;
  const int* end = slots.of_token(slots.tokens);
  if (const int* bad = std::find_if(slots.rows, end, [&](int row) { return row >= num_rows; }); bad != end) {
    check.fail<IndexError>("the plan doesn't fit: token ", (bad - slots.rows) / slots.per_token, " goes to row ", *bad,
                           ", but there are ", num_rows, " rows");
  }
  return slots;
}

void moe::check_tokens(Checks& check, const TensorView& x, const MoePlan& plan) {
  check.tensor("x", x).floating();
  if (x.rank() == 0 || x.rank() != plan.rows.rank() ||
      !std::equal(x.shape().begin(), x.shape().end() - 1, plan.rows.shape().begin())) {
    check.fail("the plan doesn't fit: x must have shape [..., H] with the leading dimensions of its expert ids, ",
               to_string(plan.rows.shape()), ", but has shape ", to_string(x.shape()));
  }
  check.tensor("x", x).shape({"...", "H"});
}

void moe::check_weights(Checks& check, const TensorView& weights, const MoePlan& plan) {
  check.tensor("weights", weights).floating();
  if (weights.shape() == plan.rows.shape()) return;
  check.fail("the plan doesn't fit: weights must have the shape of its expert ids, ", to_string(plan.rows.shape()),
             ", but has shape ", to_string(weights.shape()));
}

void detail::check_plan(std::string_view op, const std::optional<TensorView>& rows, const ExpertRows& experts,
                        int64_t num_rows) {
  Checks check(op);
  if (rows) {
    moe::checked_slots(check, {*rows, experts}, num_rows);
  } else {
    moe::Groups::checked(check, experts, num_rows);
  }
}

void moe_dispatch(const TensorView& x, const MoePlan& plan, const MutableTensorView& out, const Context& context) {
  Checks check("moe_dispatch");
  moe::check_tokens(check, x, plan);
  check.tensor("out", out).dtype_of("x", x).contiguous();
  const moe::Scatter problem{checked_slots(check, plan, "out", out), Rows::of_vectors(x), out.mutable_data()};
  Site::of(x.device(), context).run(problem);
}

void moe_dispatch_backward(const TensorView& grad_out, const MoePlan& plan, const MutableTensorView& grad_x,
                           const Context& context) {
  Checks check("moe_dispatch_backward");
  const moe::Slots slots = checked_slots(check, plan, "grad_out", grad_out);
  check.tensor("grad_x", grad_x).dtype_of("grad_out", grad_out).shape({"...", "H"}).contiguous();
  const moe::Gather problem{slots, Rows::of_vectors(grad_out), Rows{}, grad_x.mutable_data()};
  Site::of(grad_out.device(), context).run(problem);
}

void moe_combine(const TensorView& y, const TensorView& weights, const MoePlan& plan, const MutableTensorView& out,
                 const Context& context) {
  Checks check("moe_combine");
  const moe::Slots slots = checked_slots(check, plan, "y", y);
  moe::check_weights(check, weights, plan);
  check.tensor("out", out).dtype_of("y", y).shape({"...", "H"}).contiguous();
  const moe::Gather problem{slots, Rows::of_vectors(y), Rows::of_vectors(weights), out.mutable_data()};
  Site::of(y.device(), context).run(problem);
}

void moe_combine_backward(const TensorView& y, const TensorView& weights, const MoePlan& plan,
                          const TensorView& grad_out, const MoeCombineGradients& gradients, const Context& context) {
  Checks check("moe_combine_backward");
  const moe::Slots slots = checked_slots(check, plan, "y", y);
  moe::check_weights(check, weights, plan);
  check.tensor("grad_out", grad_out).dtype_of("y", y).shape({"...", "H"});
  if (gradients.y) check.tensor("grad_y", *gradients.y).dtype_of("y", y).shape({"num_rows", "H"}).contiguous();
  if (gradients.weights) {
    check.tensor("grad_weights", *gradients.weights).dtype_of("weights", weights).shape({"...", "k"}).contiguous();
  }
  if (!gradients.y && !gradients.weights) return;
  const moe::GatherBackward problem{.slots = slots,
                                    .y = Rows::of_vectors(y),
                                    .weights = Rows::of_vectors(weights),
                                    .grad_out = Rows::of_vectors(grad_out),
                                    .grad_y = gradients.y ? gradients.y->mutable_data() : nullptr,
                                    .grad_weights = gradients.weights ? gradients.weights->mutable_data() : nullptr};
  Site::of(y.device(), context).run(problem);
}

}  // namespace arcweld
