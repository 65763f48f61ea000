// Making plans: argument checks, and the choice of back end.
#include "moe/plan.h"

#include <algorithm>

#include "arcweld/moe/plan.h"
#include "core/checks.h"

namespace arcweld {
namespace {

constexpr std::string_view kPlan = "moe_plan";

void check_range(const Checks& check, std::string_view name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) check.fail(name, " must be from ", least, " to ", most, ", but is ", value);
}

int64_t checked_num_rows(Checks& check, const MoeRouting& routing) {
  check.tensor("expert_ids", routing.expert_ids).index().shape({"...", "k"});
  check_range(check, "num_experts", routing.num_experts, 1, moe::kMostSortedExperts);
  check_range(check, "pad_to", routing.pad_to, 1, moe::kMostSlots);
  const int64_t slots = routing.expert_ids.numel();
  check.at_most("the number of slots", slots, moe::kMostSlots);
  // Only an expert that has rows has padding.
  const int64_t padding = std::min(routing.num_experts, slots) * (routing.pad_to - 1);
  const int64_t num_rows = (slots + padding) / routing.pad_to * routing.pad_to;
  check.at_most("the number of rows", num_rows, moe::kMostSlots);
  return num_rows;
}

int* checked_output(Checks& check, std::string_view name, const MutableTensorView& tensor,
                    std::initializer_list<Dim> shape) {
  check.tensor(name, tensor).dtype({DType::kInt32}).shape(shape).contiguous();
  return static_cast<int*>(tensor.mutable_data());
}

// Checks the arguments, and returns the pass that sorts.
auto prepare_sort(const MoeRouting& routing, const MutableTensorView& rows, const MutableTensorView& begins,
                  const MutableTensorView& ends, const Context& context) {
  Checks check(kPlan);
  checked_num_rows(check, routing);
  const auto experts = static_cast<int>(routing.num_experts);
  const moe::Sort sort{.ids = Rows::of_scalars(routing.expert_ids),
                       .slots = static_cast<int>(routing.expert_ids.numel()),
                       .experts = experts,
                       .pad_to = static_cast<int>(routing.pad_to),
                       .rows = checked_output(check, "rows", rows, {"...", "k"}),
                       .begins = checked_output(check, "begins", begins, {experts}),
                       .ends = checked_output(check, "ends", ends, {experts})};
  return [sort, site = Site::of(rows.device(), context)](Arena& arena) { site.run(sort, arena); };
}

void check_counts(const Checks& check, const Rows& counts, int64_t num_rows) {
  for (int64_t expert = 0, left = num_rows; expert < counts.count; ++expert) {
    const int64_t count = counts.integer(expert);
    if (count < 0) check.fail<IndexError>("counts must not be negative, but is ", count, " for expert ", expert);
    if (count > left) {
      check.fail<IndexError>("counts must add up to at most num_rows = ", num_rows, ", but expert ", expert, " has ",
                             count, " rows where ", left, " are left");
    }
    left -= count;
  }
}

}  // namespace

int64_t moe_num_rows(const MoeRouting& routing) {
  Checks check(kPlan);
  return checked_num_rows(check, routing);
}

void moe_plan(const MoeRouting& routing, const MutableTensorView& rows, const MutableTensorView& begins,
              const MutableTensorView& ends, const Context& context) {
  Arena::run(kPlan, context.workspace, prepare_sort(routing, rows, begins, ends, context));
}

size_t moe_plan_workspace_bytes(const MoeRouting& routing, const MutableTensorView& rows,
                                const MutableTensorView& begins, const MutableTensorView& ends,
                                const Context& context) {
  return Arena::measure(prepare_sort(routing, rows, begins, ends, context));
}

void moe_plan_from_counts(const TensorView& counts, int64_t num_rows, const MutableTensorView& begins,
                          const MutableTensorView& ends, const Context& context) {
  Checks check("MoePlan.from_counts");
  check.tensor("counts", counts).index().shape({"E"});
  check.at_most("the number of experts", counts.numel(), moe::kMostSlots);
  check_range(check, "num_rows", num_rows, 0, moe::kMostSlots);
  const moe::Counts problem{.counts = Rows::of_scalars(counts),
                            .experts = static_cast<int>(counts.numel()),
                            .num_rows = static_cast<int>(num_rows),
                            .begins = checked_output(check, "begins", begins, {"E"}),
                            .ends = checked_output(check, "ends", ends, {"E"})};
  const Site site = Site::of(counts.device(), context);
  if (site.is_cpu()) check_counts(check, problem.counts, num_rows);
  site.run(problem);
}

}  // namespace arcweld
