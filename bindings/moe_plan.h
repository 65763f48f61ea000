// A plan, from the tensors that Python passes for it.
#pragma once

#include "arcweld/moe/plan.h"
#include "convert.h"

namespace arcweld::binding {

inline ExpertRows to_expert_rows(const Arguments& args, const Tensor& begins, const Tensor& ends) {
  return {args.view("plan.begins", begins), args.view("plan.ends", ends)};
}

inline MoePlan to_plan(const Arguments& args, const Tensor& rows, const Tensor& begins, const Tensor& ends) {
  return {args.view("plan.rows", rows), to_expert_rows(args, begins, ends)};
}

}  // namespace arcweld::binding
