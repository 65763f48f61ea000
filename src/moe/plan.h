// What `moe_plan` and `moe_plan_from_counts` hand to their back ends.
#pragma once

#include "arcweld/moe/plan.h"
#include "core/arena.h"
#include "core/rows.h"
#include "core/site.h"

namespace arcweld::moe {

inline constexpr int kMostSlots = 1 << 30;
// A GPU keeps at least three counters for each in shared memory.
inline constexpr int kMostSortedExperts = MoeRouting::kMaxExperts;

inline constexpr int kSkipped = -1;

struct Sort {
  [[nodiscard]] ARCWELD_INLINE int expert_of(int64_t id) const {
    return id >= 0 && id < experts ? static_cast<int>(id) : kSkipped;
  }

  Rows ids;
  int slots;
  int experts;
  int pad_to;
  int* rows;
  int* begins;
  int* ends;
};

struct Counts {
  Rows counts;
  int experts;
  int num_rows;
  int* begins;
  int* ends;
};

void run_cpu(const Sort& sort, Arena& arena, const Context& context);
void run_cuda(const Sort& sort, Arena& arena, const Site& site);

// On the CPU the counts are all good.
void run_cpu(const Counts& problem, const Context& context);
void run_cuda(const Counts& problem, const Site& site);

}  // namespace arcweld::moe
