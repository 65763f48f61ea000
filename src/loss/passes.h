// What the losses on logits hand to their back ends, once the arguments have been checked.
#pragma once

#include "arcweld/softmax.h"
#include "core/arena.h"
#include "core/site.h"
#include "core/strided.h"
#include "loss/objectives.h"

namespace arcweld::loss {

struct Inputs {
  Device device;
  Rows logits;
  Rows teacher{};                          // Only in distillation.
  softmax::ClassWeights column_weights{};  // Only in cross-entropy.

  [[nodiscard]] ARCWELD_INLINE int64_t rows() const { return logits.count; }
  [[nodiscard]] ARCWELD_INLINE int width() const { return static_cast<int>(logits.width); }

  // Where `column` of `row` is in a gradient, which is contiguous and of the logits' type.
  [[nodiscard]] ARCWELD_INLINE std::byte* in_gradient(void* gradient, int64_t row, int column) const {
    return static_cast<std::byte*>(gradient) + (row * logits.width + column) * size_of(logits.dtype);
  }
};

// Each row's summaries, from the slices of one rank or from all the ranks.
template <class Summary>
struct Parts {
  Strided<const Summary, 2> summaries;  // [rows, count]
  int count;
};

template <class Objective>
struct Forward {
  using Summary = Objective::Fold::Summary;
  using Gradient = Objective::Gradient;
  using Sample = Objective::Sample;
  // Between ranks, a row's summary starts the room of a softmax's.
  static_assert(sizeof(softmax::Summary) % sizeof(Summary) == 0);
  static constexpr int kRoom = VocabShard::kSummaryFloats * sizeof(float) / sizeof(Summary);

  Inputs inputs;
  Objective objective;
  softmax::Exchange exchange;
  softmax::Reducer reducer;
  policy::Results results{};        // The other losses have only `loss`, and token statistics not even that.
  Gradient* saved = nullptr;        // One for each row. May be null.
  void* gradient = nullptr;         // For an upstream gradient of 1. May be null, and is if `saved` is.
  float* counted_weight = nullptr;  // On a GPU, where a count of the rows leaves the reduction's weight.

  [[nodiscard]] ARCWELD_INLINE float weight() const {
    return counted_weight == nullptr ? reducer.weight(0) : *counted_weight;
  }

  [[nodiscard]] ARCWELD_INLINE Summary& own(int64_t row) const {
    return *reinterpret_cast<Summary*>(exchange.own + row);
  }
  [[nodiscard]] Parts<Summary> gathered() const {
    return {{reinterpret_cast<const Summary*>(exchange.gathered), {kRoom, kRoom * inputs.rows()}}, exchange.ranks};
  }

  [[nodiscard]] ARCWELD_INLINE Sample sample(int64_t row) const { return objective.sample(row); }

  // Gives the objective a place for the rows' losses: the result itself, or a buffer to be summed.
  void place_row_losses(Arena& arena) {
    if (!reducer.reduces()) objective.losses = results.loss;
    if constexpr (std::is_same_v<Objective, SoftmaxObjective>) {
      if (objective.kind == Objective::Kind::kPolicy) {
        objective.terms = arena.take<GrpoTerms>(inputs.rows());
        return;
      }
    }
    if (reducer.reduces()) objective.losses = arena.take<float>(inputs.rows());
  }

  // GRPO has metrics to sum as well, whatever its reduction.
  [[nodiscard]] std::optional<GrpoSum> grpo_sum() const {
    if constexpr (std::is_same_v<Objective, SoftmaxObjective>) {
      if (objective.kind == Objective::Kind::kPolicy) return GrpoSum{reducer, objective.terms, results};
    }
    return std::nullopt;
  }

  // Stores what one row leaves behind, once its summary is whole or is to be sent to the other ranks.
  // NOLINTNEXTLINE(modernize-use-nodiscard): some callers want only what it stores.
  ARCWELD_INLINE Gradient close(int64_t row, const OpenRow<typename Objective::Fold>& opened, const Sample& sample,
                                const Summary& summary, float weight, bool writes) const {
    if (exchange.only_summarizes) {
      if (writes) own(row) = summary;
      return {};
    }
    const Gradient result = objective.close(row, opened, sample, summary, weight, writes);
    if (writes && saved != nullptr) saved[row] = result;
    return result;
  }
};

// The gradients that arrive: for a loss, or for token statistics. One that wasn't given has null data, and is 0.
struct Upstream {
  bool is_for_stats = false;
  Rows loss{};  // If the loss is reduced, every row reads the same element.
  Rows logp{};
  Rows lse{};
  Rows entropy{};

  [[nodiscard]] ARCWELD_INLINE static float at(const Rows& gradient, int64_t row) {
    return gradient.data == nullptr ? 0 : *gradient.row<float>(row);
  }
};

template <class Gradient>
struct Backward {
  Inputs inputs;
  const Gradient* saved;
  Upstream upstream;
  void* gradient;
  bool holds_unit_gradient = false;  // Whether `gradient` is already right if a reduced loss's upstream is 1.

  [[nodiscard]] ARCWELD_INLINE bool is_done() const {
    return holds_unit_gradient && Upstream::at(upstream.loss, 0) == 1;
  }

  [[nodiscard]] ARCWELD_INLINE Gradient open(int64_t row) const {
    Gradient result = saved[row];
    if constexpr (!Gradient::kHasTeacher) {
      if (upstream.is_for_stats) {
        result.weigh(
            {Upstream::at(upstream.logp, row), Upstream::at(upstream.lse, row), Upstream::at(upstream.entropy, row)});
        return result;
      }
    }
    if (upstream.loss.data != nullptr) result.weigh(*upstream.loss.row<float>(row));
    return result;
  }
};

// Each is defined for every objective.
template <class Objective>
void run_cpu(Forward<Objective> pass, Arena& arena, const Context& context);
template <class Gradient>
void run_cpu(const Backward<Gradient>& pass, const Context& context);

template <class Objective>
void run_cuda(Forward<Objective> pass, Arena& arena, const Site& site);
template <class Gradient>
void run_cuda(const Backward<Gradient>& pass, const Site& site);

}  // namespace arcweld::loss
