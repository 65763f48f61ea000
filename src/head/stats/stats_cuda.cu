// The full form of `linear_token_stats` on a GPU: the kernels that work on one token's lists, and the order of all.
#include "cuda/runtime.cuh"
#include "head/stats/block_sort.cuh"
#include "head/stats/conclusion.h"
#include "head/stats/differentiation.h"
#include "head/stats/inspection.h"
#include "head/stats/support.h"

namespace arcweld::head {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / gpu::kWarpSize;

struct Sorting {
  softmax::Tokens asked;
  IdLists lists;
  SortedLists sorted;
  int64_t* targets;  // Each token's own, or a bad one if it has a bad id.
  Records records;   // To clear, unless their data is null.
};

// A block owns a token.
__global__ void __launch_bounds__(kThreads) sort_lists(const __grid_constant__ Sorting job) {
  constexpr int kLoadsInFlight = 4;
  constexpr int kRoom = 1024;
  __shared__ Listed room[kRoom];
  __shared__ int size;
  if (gpu::thread_index() == 0) size = 0;
  gpu::await_previous_kernel();
  const int token = gpu::block_index();
  const int target = job.asked[token].target;
  const int sorted_slots = job.sorted.entries.cols;
  const int checked_slots = target < 0 ? 0 : max(sorted_slots, job.lists.top_slot());
  Listed* entries = job.sorted.entries.at(token);
  if (job.records.data != nullptr && gpu::warp_index() == kWarps - 1) job.records.clear(token);
  __syncthreads();

  bool is_bad = false;
  for (int first = gpu::thread_index(); first < checked_slots; first += kLoadsInFlight * kThreads) {
    int64_t ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0, slot = first; i < kLoadsInFlight; ++i, slot += kThreads) {
      ids[i] = slot < checked_slots ? job.lists.id(token, target, slot) : kPadding;
    }
#pragma unroll
    for (int i = 0, slot = first; i < kLoadsInFlight; ++i, slot += kThreads) {
      is_bad |= ids[i] < kPadding || ids[i] >= job.asked.vocab;
      if (ids[i] >= 0 && slot < sorted_slots) entries[atomicAdd(&size, 1)] = {slot, static_cast<int>(ids[i])};
    }
  }
  is_bad = __syncthreads_or(is_bad ? 1 : 0) != 0;

  const int64_t bad_target = job.asked.ignore_index == -1 ? -2 : -1;
  if (gpu::thread_index() == 0) {
    job.targets[token] = is_bad ? bad_target : job.asked.target.integer(token);
    job.sorted.sizes[token] = is_bad ? 0 : size;
  }
  if (!is_bad) block_sort(entries, size, room);
}

// Afterwards `pass` takes a token with a bad id for one with a bad target.
template <class Pass>
void sort_and_check(Pass& pass, const Records& to_clear, Arena& arena, const Site& site) {
  Problem& problem = pass.dense.problem;
  auto* targets = arena.take<int64_t>(problem.tokens);
  if (arena.is_measuring()) return;
  gpu::Stream(site).launch(sort_lists, {problem.tokens, kThreads},
                           Sorting{problem.asked, pass.lists, pass.sorted, targets, to_clear});
  problem.asked.target = Rows::of_scalars({targets, DType::kInt64, {problem.tokens}, problem.device});
}

// A warp owns a token.
template <class Step, class Pass>
__global__ void __launch_bounds__(kThreads) write_tokens(const __grid_constant__ Pass pass) {
  gpu::await_previous_kernel();
  if (const int token = gpu::warp_index_in_grid(); token < pass.dense.problem.tokens) Step(pass, token).write();
}

template <class Step, class Pass>
void launch_step(const Pass& pass, const Arena& arena, const Site& site) {
  if (arena.is_measuring()) return;
  gpu::Stream(site).launch(write_tokens<Step, Pass>, {ceil_div(pass.dense.problem.tokens, kWarps), kThreads}, pass);
}

void fill_records(const FullForward& pass, Arena& arena, const Site& site) {
  if (pass.lists.has_support && !arena.is_measuring()) score_support(pass, site);
  if (!pass.needs_product()) return;
  if (!pass.inspects()) return run_pass(pass.summarizing(), arena, site);
  if constexpr (kHasHopper) {
    if (site.is_hopper() && pass.dense.problem.suit_hopper()) return inspect_on_hopper(pass, arena, site);
  }
  inspect_portably(pass, arena, site.portable());
}

}  // namespace

void run_cuda(const FullForward& checked, Arena& arena, const Site& site) {
  FullForward pass = checked;
  const softmax::Exchange& exchange = pass.dense.exchange;
  sort_and_check(pass, exchange.only_merges() ? Records{} : pass.records, arena, site);
  if (!exchange.only_merges()) fill_records(pass, arena, site);
  if (!exchange.only_summarizes) launch_step<Conclusion>(pass, arena, site);
}

void run_cuda(const FullBackward& checked, Arena& arena, const Site& site) {
  FullBackward pass = checked;
  sort_and_check(pass, Records{}, arena, site);
  launch_step<Differentiation>(pass, arena, site);
  if (pass.needs_product) return run_pass(pass.dense, arena, site);
  multiply_terms(pass.dense, arena, site);
}

}  // namespace arcweld::head
