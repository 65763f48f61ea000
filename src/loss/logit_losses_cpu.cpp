// The losses on logits on the CPU. One thread owns a row, and writes its gradient while the row is still in cache.
#include <algorithm>

#include "core/cpu.h"
#include "loss/passes.h"

namespace arcweld::loss {
namespace {

constexpr int kTileColumns = 512;

// Consecutive columns.
struct Tile {
  int first;
  int count;
  alignas(64) float logits[kTileColumns];
  alignas(64) float teacher[kTileColumns];

  [[nodiscard]] ARCWELD_INLINE int size() const { return count; }
  [[nodiscard]] ARCWELD_INLINE int column(int i) const { return first + i; }
  [[nodiscard]] ARCWELD_INLINE bool may_hold(int wanted) const { return wanted >= first && wanted < first + count; }
};

// The arguments that are copied can't alias the tile, which would keep its loops from being vectorised.
ARCWELD_VECTORIZED void add(const SoftmaxFold fold, softmax::Summary& summary, Tile& tile) { fold.add(summary, tile); }
ARCWELD_VECTORIZED void add(const DistillFold fold, DistillSummary& summary, Tile& tile) { fold.add(summary, tile); }
ARCWELD_VECTORIZED void replace_logits(const SoftmaxGradient gradient, Tile& tile) { gradient.replace_logits(tile); }
ARCWELD_VECTORIZED void replace_logits(const DistillGradient gradient, Tile& tile) { gradient.replace_logits(tile); }

// Calls `visit(tile)` for a row's first `columns` columns.
template <class Visit>
void for_each_tile(const Inputs& inputs, int64_t row, int columns, const Visit& visit) {
  Tile tile;  // NOLINT(*-member-init): clearing it would cost as much as a short row.
  const auto load = [&](const Rows& rows, float* out) {
    const int64_t offset = rows.offset(row) + tile.first * rows.column_stride;
    const auto* data = static_cast<const std::byte*>(rows.data) + offset * size_of(rows.dtype);
    cpu::load_row({.data = data, .dtype = rows.dtype, .width = tile.count, .column_stride = rows.column_stride}, 0,
                  out);
    // The next tile arrives while this one is worked on.
    const int64_t size = size_of(rows.dtype);
    const int64_t ahead = rows.column_stride == 1 ? std::min(2 * kTileColumns, columns - tile.first) * size : 0;
    for (int64_t at = kTileColumns * size; at < ahead; at += 64) __builtin_prefetch(data + at, 0, 2);
  };
  for (tile.first = 0; tile.first < columns; tile.first += kTileColumns) {
    tile.count = std::min(kTileColumns, columns - tile.first);
    load(inputs.logits, tile.logits);
    if (inputs.teacher.data != nullptr) load(inputs.teacher, tile.teacher);
    visit(tile);
  }
}

template <class Gradient>
void write_gradient(const Inputs& inputs, int64_t row, const Gradient& gradient, void* destination) {
  const int columns = std::clamp(gradient.columns, 0, inputs.width());
  for_each_tile(inputs, row, columns, [&](Tile& tile) {
    replace_logits(gradient, tile);
    cpu::store_floats(tile.logits, tile.count, inputs.in_gradient(destination, row, 0), inputs.logits.dtype,
                      tile.first);
  });
  std::fill(inputs.in_gradient(destination, row, columns), inputs.in_gradient(destination, row + 1, 0), std::byte{0});
}

template <class Task>
void for_each_row(const Inputs& inputs, const Context& context, const Task& task) {
  constexpr int kTaskElements = 1 << 15;
  const int64_t rows_per_task = ceil_div(kTaskElements, std::max(inputs.width(), 64));
  cpu::parallel_for(ceil_div(inputs.rows(), rows_per_task), cpu::thread_count(context), [&](int64_t index, int) {
    const int64_t end = std::min((index + 1) * rows_per_task, inputs.rows());
    for (int64_t row = index * rows_per_task; row < end; ++row) task(row);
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
      for (int rank = 0; rank < pass.exchange.ranks; ++rank) opened.fold.merge(summary, pass.gathered().at(row, rank));
    } else if (opened.is_live) {
      for_each_tile(pass.inputs, row, pass.objective.span.count, [&](Tile& tile) { add(opened.fold, summary, tile); });
    }
    const auto gradient = pass.close(row, opened, pass.sample(row), summary, weight, true);
    if (pass.gradient != nullptr) write_gradient(pass.inputs, row, gradient, pass.gradient);
  });

  if (pass.exchange.only_summarizes) return;
  if (const auto sum = pass.grpo_sum()) {
    softmax::sum_rows(*sum, pass.inputs.rows(), 1);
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
template void run_cpu(const Backward<SoftmaxGradient>&, const Context&);
template void run_cpu(const Backward<DistillGradient>&, const Context&);

}  // namespace arcweld::loss
