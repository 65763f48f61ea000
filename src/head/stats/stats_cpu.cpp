// The full form of `linear_token_stats` on the CPU.
#include <algorithm>
#include <functional>

#include "head/slab_walk.h"
#include "head/stats/conclusion.h"
#include "head/stats/differentiation.h"
#include "head/stats/support.h"

namespace arcweld::head {
namespace {

void for_each_token(int tokens, int slots, const Context& context, const std::function<void(int token)>& task) {
  constexpr int kElementsPerSlot = 32;
  cpu::parallel_ranges(tokens, int64_t{slots} * kElementsPerSlot, context, [&](int64_t first, int64_t end) {
    for (auto token = static_cast<int>(first); token < end; ++token) task(token);
  });
}

void sort_list(const softmax::Tokens& asked, const IdLists& lists, const SortedLists& sorted, int token) {
  const int target = asked[token].target;
  Listed* entries = sorted.entries.at(token);
  int size = 0;
  for (int slot = 0; slot < sorted.entries.cols && target >= 0; ++slot) {
    if (const int64_t id = lists.id(token, target, slot); id >= 0 && id < asked.vocab) {
      entries[size++] = {slot, static_cast<int>(id)};
    }
  }
  std::sort(entries, entries + size);
  sorted.sizes[token] = size;
}

// Fills the records from the dense product's scores. Each token has a tail and a heap of likeliest tokens for each
// block across a slab, so that tasks share none.
class Inspector {
 public:
  Inspector(const FullForward& pass, Arena& arena)
      : pass_(pass),
        k_(pass.lists.top_k()),
        tails_(Matrix<Tail>::take(arena, pass.dense.problem.tokens, kParts)),
        heaps_(Matrix<topk::Key>::take(arena, pass.dense.problem.tokens, kParts * k_)) {}

  void open(int token) const {
    std::fill_n(tails_.at(token), kParts, Tail{});
    std::fill_n(heaps_.at(token), heaps_.cols, 0);
  }

  void operator()(const ScoreRun& run) const {
    const softmax::Token asked = pass_.dense.problem.asked[run.token];
    Tail tail;
    for (int i = 0; i < run.count; ++i) {
      if (run.first_id + i != asked.target) tail.merge(Tail::of(run.scores[i]), asked.map);
    }
    tails_.at(run.token, run.part)->merge(tail, asked.map);
    if (pass_.picks_ids()) pick(run);
    if (k_ > 0) sift(run);
  }

  void close(int token) const {
    const ScoreMap map = pass_.dense.problem.asked[token].map;
    for (int part = 0; part < kParts; ++part) pass_.records.tails()[token].merge(*tails_.at(token, part), map);
    topk::Key* top = pass_.records.top(token);
    std::partial_sort_copy(heaps_.at(token), heaps_.at(token, heaps_.cols), top, top + k_, std::greater{});
  }

 private:
  static constexpr int kParts = kSlabCols / kBlockCols;

  void pick(const ScoreRun& run) const {
    const SortedList list = pass_.sorted[run.token];
    const int end = list.lower_bound(run.first_id + run.count);
    for (int index = list.lower_bound(run.first_id); index < end; ++index) {
      const auto [slot, id] = list.entries[index];
      pass_.records.scores(run.token)[slot] = run.scores[id - run.first_id];
    }
  }

  void sift(const ScoreRun& run) const {
    topk::Key* heap = heaps_.at(run.token, run.part * k_);
    for (int i = 0; i < run.count; ++i) {
      const topk::Key key = topk::to_key(run.scores[i], run.first_id + i);
      if (key < heap[0]) continue;
      std::pop_heap(heap, heap + k_, std::greater{});
      heap[k_ - 1] = key;
      std::push_heap(heap, heap + k_, std::greater{});
    }
  }

  const FullForward& pass_;
  int k_;
  Matrix<Tail> tails_;
  Matrix<topk::Key> heaps_;
};

void inspect_product(const FullForward& pass, Arena& arena, const Context& context) {
  const Inspector inspector(pass, arena);
  const int tokens = arena.is_measuring() ? 0 : pass.dense.problem.tokens;
  for_each_token(tokens, pass.lists.slots(), context, [&](int token) { inspector.open(token); });
  summarize_tokens(pass.summarizing(), arena, context, std::cref(inspector));
  for_each_token(tokens, pass.lists.slots(), context, [&](int token) { inspector.close(token); });
}

}  // namespace

void run_cpu(const FullForward& pass, Arena& arena, const Context& context) {
  const Problem& problem = pass.dense.problem;
  const softmax::Exchange& exchange = pass.dense.exchange;
  const int tokens = arena.is_measuring() ? 0 : problem.tokens;
  for_each_token(tokens, pass.lists.slots(), context, [&](int token) {
    sort_list(problem.asked, pass.lists, pass.sorted, token);
    if (!exchange.only_merges()) pass.records.clear(token);
  });
  if (!exchange.only_merges()) {
    if (pass.inspects()) {
      inspect_product(pass, arena, context);
    } else if (pass.needs_product()) {
      run_cpu(pass.summarizing(), arena, context);
    }
    if (pass.lists.has_support && !arena.is_measuring()) score_support(pass, context);
  }
  if (exchange.only_summarizes) return;
  for_each_token(tokens, pass.lists.slots(), context, [&](int token) { Conclusion(pass, token).write(); });
}

void run_cpu(const FullBackward& pass, Arena& arena, const Context& context) {
  const Problem& problem = pass.dense.problem;
  for_each_token(arena.is_measuring() ? 0 : problem.tokens, pass.lists.slots(), context, [&](int token) {
    sort_list(problem.asked, pass.lists, pass.sorted, token);
    Differentiation(pass, token).write();
  });
  if (pass.needs_product) return run_cpu(pass.dense, arena, context);
  multiply_terms(pass.dense, arena, context);
}

}  // namespace arcweld::head
