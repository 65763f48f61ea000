// Block top-k on the CPU. Each thread owns whole rows, and reads each once.
#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "core/cpu.h"
#include "decode/topk.h"

namespace arcweld::topk {
namespace {

constexpr int kChunk = 64;

// A bit for each score above `bar`.
ARCWELD_VECTORIZED uint64_t scores_above(const std::array<float, kChunk>& scores, uint32_t bar) {
  uint64_t above = 0;
  for (uint64_t i = 0; i < kChunk; ++i) above |= static_cast<uint64_t>(to_level(scores[i]) > bar) << i;
  return above;
}

// Returns the lowest level kept.
uint32_t keep_best(std::vector<Key>& keys, int k) {
  std::ranges::nth_element(keys, keys.begin() + k - 1, std::greater{});
  keys.resize(k);
  return level_of(keys.back());
}

// Collects the blocks that beat the k-th best so far, and raises that bar whenever their number has doubled. A later
// block loses a tie, so it must be strictly above.
std::vector<int> select(const Problem& problem, int head, int sequence, int count) {
  const AnyStrided<3> score(problem.score.data, problem.dtype, problem.score.strides);
  std::array<float, kChunk> scores;
  std::vector<Key> keys;
  keys.reserve(2 * problem.k + kChunk);
  uint32_t bar = 0;
  for (int start = 0; start < count; start += kChunk) {
    const int width = std::min(kChunk, count - start);
    cpu::convert(cpu::line_of(score, head, sequence, start), cpu::floats(scores.data()), 1, width);
    std::fill(scores.begin() + width, scores.end(), kDeadScore);
    for (uint64_t above = scores_above(scores, bar); above != 0; above &= above - 1) {
      const int at = std::countr_zero(above);
      keys.push_back(to_key(scores[at], start + at));
    }
    if (std::ssize(keys) >= int64_t{2} * problem.k) bar = keep_best(keys, problem.k);
  }
  if (count > 0) keep_best(keys, std::min(problem.k, count));

  std::vector<int> ids(keys.size());
  std::ranges::transform(keys, ids.begin(), id_of);
  std::ranges::sort(ids);
  return ids;
}

template <class Write>
void for_each_selection(const Problem& problem, const Context& context, const Write& write) {
  cpu::parallel_for(problem.rows(), cpu::thread_count(context), [&](int64_t row, int /*thread*/) {
    const int head = static_cast<int>(row % problem.heads);
    const int sequence = static_cast<int>(row / problem.heads);
    const int tokens = problem.blocks.live_tokens(problem.seq_lens[sequence]);
    write(head, sequence, tokens, select(problem, head, sequence, problem.blocks.count(tokens)));
  });
}

}  // namespace

void run_cpu(const Problem& problem, const IdOutput& output, const Context& context) {
  for_each_selection(problem, context, [&](int head, int sequence, int /*tokens*/, std::span<const int> ids) {
    const Strided<int> out = output.ids.line(head, sequence);
    for (int i = 0; i < problem.k; ++i) out[i] = i < std::ssize(ids) ? ids[i] : kNoBlock;
  });
}

void run_cpu(const Problem& problem, const PageOutput& output, const Context& context) {
  for_each_selection(problem, context, [&](int head, int sequence, int tokens, std::span<const int> ids) {
    const Pages& pages = output.pages;
    const Strided<const int> places = output.req_to_token.line(0, output.slot_ids[sequence]);
    const Strided<int> table = output.table.line(head, sequence);
    const int selected = static_cast<int>(ids.size());
    const int live_entries = selected * pages.per_block.value();
    for (int entry = 0; entry < problem.k * pages.per_block.value(); ++entry) {
      table[entry] =
          entry < live_entries ? pages.entry(places[pages.position(ids.data(), entry)], problem.heads, head) : 0;
    }
    output.lengths[sequence * problem.heads + head] = problem.blocks.tokens_in(ids.data(), selected, tokens);
  });
}

}  // namespace arcweld::topk
