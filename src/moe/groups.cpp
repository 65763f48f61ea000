#include "moe/groups.h"

namespace arcweld::moe {

Groups Groups::checked(Checks& checks, const ExpertRows& experts, int64_t rows) {
  constexpr int64_t kMostRows = int64_t{1} << 30;
  constexpr int64_t kMostExperts = int64_t{1} << 16;
  checks.tensor("plan.begins", experts.begins).dtype({DType::kInt32}).shape({"E"}).contiguous();
  checks.tensor("plan.ends", experts.ends).dtype({DType::kInt32}).shape({"E"}).contiguous();
  checks.at_most("the number of rows", rows, kMostRows);
  checks.at_most("the number of experts", experts.begins.numel(), kMostExperts);
  const Groups groups{.begins = static_cast<const int*>(experts.begins.data()),
                      .ends = static_cast<const int*>(experts.ends.data()),
                      .count = static_cast<int>(experts.begins.numel()),
                      .rows = static_cast<int>(rows)};
  if (experts.begins.device().is_cuda()) return groups;
  for (int expert = 0, first_free = 0; expert < groups.count; first_free = groups.ends[expert++]) {
    const int begin = groups.begins[expert];
    const int end = groups.ends[expert];
    if (begin < first_free || end < begin || end > rows) {
      checks.fail<IndexError>("the plan doesn't fit: expert ", expert, " owns rows [", begin, ", ", end,
                              "), which must lie in [", first_free, ", ", rows, ")");
    }
  }
  return groups;
}

}  // namespace arcweld::moe
