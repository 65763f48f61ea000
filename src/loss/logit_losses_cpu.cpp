// The losses on logits on the CPU. One thread owns a row, and writes its gradient while the row is still in cache.
#include <algorithm>

#include "core/cpu.h"
#include "loss/passes.h"

namespace arcweld::loss {
namespace {

constexpr int kTileColumns = 1024;

// Consecutive columns, and then banned tokens up to a whole vector, which spares each loop a scalar end.
struct Tile {
  static constexpr Form kForm = Form::kAny;

  int first;
  int count;
  alignas(64) float logits[kTileColumns];
  alignas(64) float teacher[kTileColumns];

  [[nodiscard]] ARCWELD_INLINE int size() const { return round_up(count, kCpuLanes); }
  [[nodiscard]] ARCWELD_INLINE int column(int i) const { return first + i; }
  [[nodiscard]] ARCWELD_INLINE bool may_hold(int wanted) const { return wanted >= first && wanted < first + count; }
};

// The arguments that are copied can't alias the tile, which would keep its loops from being vectorised.
ARCWELD_VECTORIZED void add(const SoftmaxFold fold, softmax::Summary& summary, Tile& tile) { fold.add(summary, tile); }
ARCWELD_VECTORIZED void add(const DistillFold fold, DistillSummary& summary, Tile& tile) { fold.add(summary, tile); }
ARCWELD_VECTORIZED void add(const JsdFold fold, JsdSummary& summary, Tile& tile) { fold.add(summary, tile); }
ARCWELD_VECTORIZED JsdFold::PlainSum sum_plainly(const JsdFold fold, Tile& tile) { return fold.sum_plainly(tile); }
ARCWELD_VECTORIZED void add_rest(const DistillFold fold, DistillSummary& rest, Tile& tile) {
  fold.add_rest(rest, tile);
}
ARCWELD_VECTORIZED float curve_of(const DistillFold fold, const Tile& tile, const DistillSummary whole) {
  return fold.curve_of(tile, whole);
}
ARCWELD_VECTORIZED void add_weighted(const SoftmaxFold fold, softmax::Summary& summary, Tile& tile,
                                     const softmax::ClassWeights by_column) {
  fold.add_weighted(summary, tile, by_column);
}
ARCWELD_VECTORIZED void replace_logits(const SoftmaxGradient gradient, Tile& tile) { gradient.replace_logits(tile); }
ARCWELD_VECTORIZED void replace_logits(const WeightedGradient gradient, Tile& tile) { gradient.replace_logits(tile); }
ARCWELD_VECTORIZED void replace_logits(const DistillGradient gradient, Tile& tile) { gradient.replace_logits(tile); }

template <class Math>
void load_tile(const Inputs& inputs, int64_t row, const Math& math, Tile& tile) {
  const auto load = [&](const Rows& rows, float banned, float* out) {
    cpu::convert(cpu::plane_of(rows, row).from(0, tile.first), cpu::floats(out), 1, tile.count);
    std::fill(out + tile.count, out + tile.size(), banned);
  };
  load(inputs.logits, -kInfinity, tile.logits);
  if constexpr (Math::kHasTeacher) load(inputs.teacher, math.banned_teacher(), tile.teacher);
}

// Calls `visit(tile)` for a row's first `columns` columns.
template <class Math, class Visit>
void for_each_tile(const Inputs& inputs, int64_t row, int columns, const Math& math, const Visit& visit) {
  Tile tile;  // NOLINT(*-member-init): clearing it would cost as much as a short row.
  for (tile.first = 0; tile.first < columns; tile.first += kTileColumns) {
    tile.count = std::min(kTileColumns, columns - tile.first);
    load_tile(inputs, row, math, tile);
    visit(tile);
  }
}

template <class Fold>
Fold::Summary summarize(const Inputs& inputs, int64_t row, int columns, const Fold& fold) {
  typename Fold::Summary summary;
  for_each_tile(inputs, row, columns, fold, [&](Tile& tile) { add(fold, summary, tile); });
  if constexpr (std::is_same_v<Fold, DistillFold>) {
    if (fold.is_confident(summary)) {
      summary = summary.with_no_terms();
      for_each_tile(inputs, row, columns, fold, [&](Tile& tile) { add_rest(fold, summary, tile); });
    }
    if (fold.is_near(summary)) {
      summary.curve = 0;
      for_each_tile(inputs, row, columns, fold, [&](Tile& tile) { summary.curve += curve_of(fold, tile, summary); });
    }
  } else if constexpr (std::is_same_v<Fold, SoftmaxFold>) {
    if (fold.extras.mean && inputs.column_weights.are_given) {
      summary.total = 0;
      for_each_tile(inputs, row, columns, fold,
                    [&](Tile& tile) { add_weighted(fold, summary, tile, inputs.column_weights); });
    }
  }
  return summary;
}

JsdSummary summarize(const Inputs& inputs, int64_t row, int columns, const JsdFold& fold) {
  JsdSummary summary;
  bool is_far = fold.may_be_far();
  for_each_tile(inputs, row, columns, fold, [&](Tile& tile) {
    if (is_far && tile.count == tile.size()) {  // Padding is banned, so it would fail.
      const auto [sums, margin] = sum_plainly(fold, tile);
      is_far = JsdFold::is_far(margin);
      if (is_far) return JsdFold::merge(summary, sums);
      load_tile(inputs, row, fold, tile);
    }
    add(fold, summary, tile);
  });
  return summary;
}

template <class Gradient>
void write_gradient(const Inputs& inputs, int64_t row, const Gradient& gradient, void* destination) {
  if constexpr (std::is_same_v<Gradient, SoftmaxGradient>) {
    const WeightedGradient weighted{gradient, inputs.column_weights};
    if (weighted.is_needed()) return write_gradient(inputs, row, weighted, destination);
  }
  const int columns = std::clamp(gradient.columns, 0, inputs.width());
  for_each_tile(inputs, row, columns, gradient, [&](Tile& tile) {
    replace_logits(gradient, tile);
    cpu::store_floats(tile.logits, tile.count, inputs.in_gradient(destination, row, 0), inputs.logits.dtype,
                      tile.first);
  });
  std::fill(inputs.in_gradient(destination, row, columns), inputs.in_gradient(destination, row + 1, 0), std::byte{0});
}

template <class Task>
void for_each_row(const Inputs& inputs, const Context& context, const Task& task) {
  cpu::parallel_ranges(inputs.rows(), std::max(inputs.width(), 64), context, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) task(row);
  });
}

}  // namespace

template <class Objective>
void run_cpu(Forward<Objective> pass, Arena& arena, const Context& context) {
  pass.place_row_losses(arena);
  if (arena.is_measuring()) return;

  const float weight = softmax::find_weight(pass.reducer);
  for_each_row(pass.inputs, context, [&](int64_t row) {
    const auto opened = pass.objective.open(row);
    typename Objective::Fold::Summary summary;
    if (opened.is_live && pass.exchange.only_merges()) {
      for (int rank = 0; rank < pass.exchange.ranks; ++rank)
        opened.fold.merge(summary, *pass.gathered().summaries.at(row, rank));
    } else if (opened.is_live) {
      summary = summarize(pass.inputs, row, pass.objective.span.count, opened.fold);
    }
    const auto gradient = pass.close(row, opened, pass.sample(row), summary, weight, true);
    if (pass.gradient != nullptr) write_gradient(pass.inputs, row, gradient, pass.gradient);
  });

  if (pass.exchange.only_summarizes) return;
  if (const auto sum = pass.grpo_sum()) {
    softmax::sum_rows(*sum, pass.inputs.rows());
  } else if (pass.reducer.reduces()) {
    softmax::reduce_losses(pass.reducer, pass.objective.losses, pass.results.loss, nullptr);
  }
}

template <class Gradient>
void run_cpu(const Backward<Gradient>& pass, const Context& context) {
  if (pass.is_done()) return;
  for_each_row(pass.inputs, context,
               [&](int64_t row) { write_gradient(pass.inputs, row, pass.open(row), pass.gradient); });
}

template void run_cpu(Forward<SoftmaxObjective>, Arena&, const Context&);
template void run_cpu(Forward<DistillObjective>, Arena&, const Context&);
template void run_cpu(Forward<JsdObjective>, Arena&, const Context&);
template void run_cpu(const Backward<SoftmaxGradient>&, const Context&);
template void run_cpu(const Backward<DistillGradient>&, const Context&);

}  // namespace arcweld::loss
