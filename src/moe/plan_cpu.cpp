// Plans on the CPU: a counting sort, in which each task owns consecutive slots and has a counter for every expert.
#include <algorithm>
#include <utility>

#include "core/cpu.h"
#include "moe/plan.h"

namespace arcweld::moe {

void run_cpu(const Sort& sort, Arena& arena, const Context& context) {
  constexpr int kLeastShare = 1 << 14;
  constexpr int kMostTasks = 64;
  constexpr int kLineCounters = 16;  // Tasks share no cache line.
  const int share = std::max(kLeastShare, ceil_div(sort.slots, kMostTasks));
  const int tasks = ceil_div(sort.slots, share);
  const int64_t pitch = round_up(sort.experts, kLineCounters);
  int* table = arena.take<int>(tasks * pitch);
  if (arena.is_measuring()) return;

  const auto for_each_slot = [&](const auto& visit) {
    cpu::parallel_for(tasks, cpu::thread_count(context), [&](int64_t task, int /*thread*/) {
      const int64_t end = std::min<int64_t>((task + 1) * share, sort.slots);
      for (int64_t slot = task * share; slot < end; ++slot) visit(slot, table + task * pitch);
    });
  };

  // Between the passes, `rows` holds each slot's expert.
  std::fill_n(table, tasks * pitch, 0);
  for_each_slot([&](int64_t slot, int* counts) {
    const int expert = sort.rows[slot] = sort.expert_of(sort.ids.integer(slot));
    if (expert != kSkipped) ++counts[expert];
  });
  for (int expert = 0, row = 0; expert < sort.experts; ++expert) {
    row = sort.begins[expert] = round_up(row, sort.pad_to);
    for (int task = 0; task < tasks; ++task) row += std::exchange(table[task * pitch + expert], row);
    sort.ends[expert] = row;
  }
  for_each_slot([&](int64_t slot, int* next_rows) {
    if (const int expert = sort.rows[slot]; expert != kSkipped) sort.rows[slot] = next_rows[expert]++;
  });
}

void run_cpu(const Counts& problem, const Context& /*context*/) {
  for (int expert = 0, row = 0; expert < problem.experts; ++expert) {
    problem.begins[expert] = row;
    row += static_cast<int>(problem.counts.integer(expert));
    problem.ends[expert] = row;
  }
}

}  // namespace arcweld::moe
