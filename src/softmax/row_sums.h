// Sums over a loss's rows, written once for the CPU and the GPU. A `Sum` has:
//
//   Totals               std::array<double, N>
//   load(row)            reads what the row's terms need, and computes nothing with it
//   terms(row, loaded)   the row's Totals
//   finish(totals)       writes the results; one thread calls it, even if there are no rows
//   kThreads, kUnroll    a GPU block's threads, and the loads that each has in flight
#pragma once

#include <array>

#include "softmax/reduction.h"

namespace arcweld::softmax {

template <size_t kTerms>
ARCWELD_INLINE void add_terms(std::array<double, kTerms>& totals, const std::array<double, kTerms>& terms) {
  for (size_t i = 0; i < kTerms; ++i) totals[i] += terms[i];
}

template <class Sum>
void sum_rows(const Sum& sum, int64_t rows) {
  typename Sum::Totals totals{};
  for (int64_t row = 0; row < rows; ++row) add_terms(totals, sum.terms(row, sum.load(row)));
  sum.finish(totals);
}

struct WeightSum {
  using Totals = std::array<double, 1>;
  static constexpr int kThreads = 1024;
  static constexpr int kUnroll = 4;

  Reducer reducer;
  float* weight;

  [[nodiscard]] int64_t rows() const { return reducer.counts_rows ? reducer.live.count() : 0; }
  [[nodiscard]] ARCWELD_INLINE uint64_t load(int64_t row) const { return reducer.live.load(row); }
  [[nodiscard]] ARCWELD_INLINE Totals terms(int64_t /*row*/, uint64_t flag) const {
    return {reducer.live.is_live(flag) ? reducer.count_of(flag) : 0.0};
  }
  ARCWELD_INLINE void finish(const Totals& totals) const { *weight = reducer.weight(totals[0]); }
};

struct LossSum {
  using Totals = std::array<double, 2>;
  static constexpr int kThreads = 1024;
  static constexpr int kUnroll = 4;

  struct Row {
    uint64_t flag;
    float loss;
  };

  Reducer reducer;
  const float* row_losses;
  float* loss;
  float* weight;

  [[nodiscard]] ARCWELD_INLINE Row load(int64_t row) const { return {reducer.live.load(row), row_losses[row]}; }
  [[nodiscard]] ARCWELD_INLINE Totals terms(int64_t /*row*/, const Row& loaded) const {
    return reducer.live.is_live(loaded.flag) ? Totals{loaded.loss, reducer.count_of(loaded.flag)} : Totals{};
  }
  ARCWELD_INLINE void finish(const Totals& totals) const {
    const float each = reducer.weight(totals[1]);
    *loss = static_cast<float>(totals[0] * each);
    if (weight != nullptr) *weight = each;
  }
};

}  // namespace arcweld::softmax
