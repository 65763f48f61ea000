// A support's products on the CPU. Their sums are in fp64.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/cpu.h"
#include "head/stats/support.h"

namespace arcweld::head {
namespace {

ARCWELD_VECTORIZED float dot(const float* a, const float* b, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return static_cast<float>(sum);
}

// Makes rows of a gradient, one after another.
class RowWriter {
 public:
  RowWriter(const Gradient& gradient, int width, bool accumulates)
      : gradient_(gradient), accumulates_(accumulates), sums_(width), floats_(width) {}

  // Each term weighs its row of `source`, or 1 without a source.
  void write(int64_t row, std::span<const Term> terms, const Rows* source) {
    if (!gradient_.is_wanted()) return;
    const auto width = static_cast<int64_t>(sums_.size());
    std::ranges::fill(sums_, 0);
    if (accumulates_) std::copy_n(static_cast<const float*>(gradient_.data) + row * width, width, sums_.begin());
    for (const auto [dz, index] : terms) {
      if (source != nullptr) cpu::load_row(*source, index, floats_.data());
      for (int64_t i = 0; i < width; ++i) sums_[i] += source != nullptr ? double{dz} * floats_[i] : dz;
    }
    std::ranges::transform(sums_, floats_.begin(), [](double sum) { return static_cast<float>(sum); });
    cpu::store_floats(floats_.data(), width, gradient_.data, gradient_.dtype, row * width);
  }

 private:
  Gradient gradient_;
  bool accumulates_;
  std::vector<double> sums_;
  std::vector<float> floats_;
};

std::span<const Term> terms_of(const ListedDz& dz, int64_t token) {
  return {dz.terms.at(static_cast<int>(token)), static_cast<size_t>(dz.rows[token].terms)};
}

// A counting sort. Column c's terms are then `[starts[c], starts[c + 1])`, in order of token.
void transpose(const ListedDz& dz, std::span<int64_t> starts, Term* by_column) {
  std::ranges::fill(starts, 0);
  for (int token = 0; token < dz.terms.rows; ++token) {
    for (const Term& term : terms_of(dz, token)) ++starts[term.index];
  }
  std::inclusive_scan(starts.begin(), starts.end(), starts.begin());
  for (int token = dz.terms.rows - 1; token >= 0; --token) {
    for (const Term& term : terms_of(dz, token)) by_column[--starts[term.index]] = {term.dz, token};
  }
}

}  // namespace

void score_support(const FullForward& pass, const Context& context) {
  const Problem& problem = pass.dense.problem;
  const ScoreMap& map = problem.asked.map;
  cpu::parallel_ranges(problem.tokens, problem.width, context, [&](int64_t first, int64_t end) {
    std::vector<float> hidden(problem.width);
    std::vector<float> weight(problem.width);
    for (auto token = static_cast<int>(first); token < end; ++token) {
      const SortedList support = pass.sorted[token];
      if (support.size > 0) cpu::load_row(problem.hidden, token, hidden.data());
      for (const auto [slot, id] : std::span(support.entries, support.size)) {
        const int column = problem.column_of(id);
        if (column < 0) continue;
        float bias = 0;
        if (problem.bias.data != nullptr) cpu::load_row(problem.bias, column, &bias);
        cpu::load_row(problem.weight, column, weight.data());
        const float raw = dot(hidden.data(), weight.data(), problem.width) + bias;
        pass.records.scores(token)[slot] = map.is_capped() ? map.cap(raw) : raw;
      }
    }
  });
}

void multiply_terms(const Backward& pass, Arena& arena, const Context& context) {
  const Problem& problem = pass.problem;
  const Gradients& gradients = pass.gradients;
  const int64_t columns = problem.weight.count;
  auto* starts = arena.take<int64_t>(columns + 1);
  auto* by_column = arena.take<Term>(int64_t{problem.tokens} * pass.listed.terms.cols);
  if (arena.is_measuring()) return;

  cpu::parallel_ranges(problem.tokens, problem.width, context, [&](int64_t first, int64_t end) {
    RowWriter hidden(gradients.hidden, problem.width, false);
    for (int64_t token = first; token < end; ++token)
      hidden.write(token, terms_of(pass.listed, token), &problem.weight);
  });
  if (!gradients.weight.is_wanted() && !gradients.bias.is_wanted()) return;
  transpose(pass.listed, {starts, starts + columns + 1}, by_column);
  cpu::parallel_ranges(columns, problem.width, context, [&](int64_t first, int64_t end) {
    RowWriter weight(gradients.weight, problem.width, gradients.accumulate);
    RowWriter bias(gradients.bias, 1, gradients.accumulate);
    for (int64_t column = first; column < end; ++column) {
      const std::span<const Term> terms(by_column + starts[column], by_column + starts[column + 1]);
      weight.write(column, terms, &problem.hidden);
      bias.write(column, terms, nullptr);
    }
  });
}

}  // namespace arcweld::head
