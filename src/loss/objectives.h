// The per-loss parts of the row kernels. An objective has:
//
//   Fold       sums tiles of a row into a `Fold::Summary`, and merges summaries
//   Gradient   turns tiles of a row into their gradient
//              In both, `narrow<kForm>()` makes constants of the options that the form settles.
//   open(row)  the row's Fold, and whether it is to be read at all
//   sample(row)
//              what `close` needs of the row that a kernel should load early
//   close(row, opened, sample, summary, weight, writes)
//              the row's Gradient, times `weight`. With `writes` it also stores the row's results.
#pragma once

#include "core/strided.h"
#include "loss/distill_math.h"
#include "loss/grpo_sum.h"
#include "loss/jsd_math.h"
#include "loss/softmax_math.h"
#include "softmax/reduction.h"
#include "softmax/tokens.h"

namespace arcweld::loss {

template <class Fold>
struct OpenRow {
  Fold fold;
  bool is_live;
  bool is_bad = false;  // Not live, and its results are NaN.
  int target = 0;       // In the whole vocabulary, if the loss has one.
};

struct SoftmaxObjective {
  using Fold = SoftmaxFold;
  using Gradient = SoftmaxGradient;
  using Sample = policy::Sample;

  enum class Kind : std::uint8_t { kTokenStats, kCrossEntropy, kZLoss, kPolicy };

  Kind kind;
  softmax::Span span;
  softmax::Tokens tokens;    // kZLoss has only the map...
  softmax::LiveRows mask{};  // ...and these.
  Extras extras{};
  softmax::CrossEntropy cross_entropy{};
  softmax::ClassWeights class_weights{};
  policy::Policy policy{};

  // Each may be null.
  float* losses = nullptr;
  float* logp = nullptr;
  float* lse = nullptr;
  float* entropy = nullptr;
  int64_t* argmax = nullptr;
  GrpoTerms* terms = nullptr;

  [[nodiscard]] ARCWELD_INLINE OpenRow<Fold> open(int64_t row) const {
    if (kind == Kind::kZLoss) return {{tokens.map, extras, span.first, kNoTarget}, mask[row]};
    const softmax::Token token = tokens[row];
    const int column = token.target - span.first;
    return {.fold = {token.map, extras, span.first, column >= 0 && column < span.count ? column : kNoTarget},
            .is_live = token.target >= 0,
            .is_bad = token.target == softmax::Token::kBad,
            .target = token.target};
  }

  [[nodiscard]] ARCWELD_INLINE Sample sample(int64_t row) const {
    if (class_weights.are_given) return {.weight = class_weights[tokens.target.integer(row)]};
    return kind == Kind::kPolicy ? policy[row] : Sample{};
  }

  [[nodiscard]] ARCWELD_INLINE Gradient close(int64_t row, const OpenRow<Fold>& opened, const Sample& sample,
                                              const Fold::Summary& summary, float weight, bool writes) const {
    if (!opened.is_live) {
      const float blank = opened.is_bad ? kNaN : 0;
      if (writes) write(row, {blank, blank, opened.is_bad ? 1 : 0}, {blank, blank, blank}, -1);
      return {};
    }
    const ScoreMap& map = opened.fold.map;
    const auto whole = softmax::WholeRow::of(summary, opened.target, map);
    const auto& [distribution, stats, likeliest, is_banned] = whole;
    RowLoss loss = loss_of(stats, sample);
    softmax::Slopes slopes = softmax::Slopes::of(loss.by_stats, distribution);
    if (class_weights.are_given) {
      const auto weighted = softmax::WeightedCrossEntropy::of(cross_entropy, sample.weight, summary, whole, map);
      loss.terms.loss = weighted.loss;
      slopes = weighted.slopes;
    }
    if (writes) write(row, loss.terms, stats, likeliest);
    return {.slopes = slopes.times(weight * map.gradient_factor),
            .normalizer = distribution.normalizer,
            .map = map,
            .entropy = distribution.entropy,
            .target = opened.fold.target,
            .columns = is_banned ? 0 : span.count};
  }

 private:
  // Beyond any tile. A negative one would be saved as the bits of a NaN, which compares unequal to itself.
  static constexpr int kNoTarget = 3 << 29;

  struct RowLoss {
    GrpoTerms terms{};          // The other losses have only `loss`.
    softmax::Stats by_stats{};  // The loss's gradient.
  };

  [[nodiscard]] ARCWELD_INLINE RowLoss loss_of(const softmax::Stats& stats, const Sample& sample) const {
    if (kind == Kind::kCrossEntropy) return {{cross_entropy.loss(stats)}, cross_entropy.gradients(1, stats.lse)};
    if (kind == Kind::kZLoss) return {{stats.lse * stats.lse}, {.lse = 2 * stats.lse}};
    if (kind == Kind::kTokenStats) return {};
    const policy::Objective& objective = policy.objective;
    const policy::Term surrogate = objective.surrogate(stats.logp - sample.old_logp, stats.logp, sample);
    const policy::Term kl = policy.has_reference ? policy::Objective::divergence(stats.logp, sample) : policy::Term{};
    return {{objective.penalised(surrogate.value, kl.value), kl.value, 1, surrogate.is_clipped ? 1 : 0},
            {.logp = objective.penalised(surrogate.slope, kl.slope)}};
  }

  ARCWELD_INLINE void write(int64_t row, const GrpoTerms& own, const softmax::Stats& stats, int likeliest) const {
    if (losses != nullptr) losses[row] = own.loss;
    if (terms != nullptr) terms[row] = own;
    if (logp != nullptr) logp[row] = stats.logp;
    if (lse != nullptr) lse[row] = stats.lse;
    if (entropy != nullptr) entropy[row] = stats.entropy;
    if (argmax != nullptr) argmax[row] = likeliest;
  }
};

struct DistillObjective {
  using Fold = DistillFold;
  using Gradient = DistillGradient;
  struct Sample {};

  softmax::Span span;
  softmax::LiveRows mask;
  Fold fold;
  float gradient_factor;
  // One of these is null.
  float* losses = nullptr;
  Strided<Normalizers> normalizers{};

  [[nodiscard]] ARCWELD_INLINE OpenRow<Fold> open(int64_t row) const { return {fold, mask[row]}; }
  [[nodiscard]] ARCWELD_INLINE static Sample sample(int64_t /*row*/) { return {}; }

  [[nodiscard]] ARCWELD_INLINE Gradient close(int64_t row, const OpenRow<Fold>& opened, const Sample& /*sample*/,
                                              const Fold::Summary& summary, float weight, bool writes) const {
    const auto [loss, gradient] =
        opened.is_live ? opened.fold.conclude(summary, weight * gradient_factor, span.count) : Fold::Conclusion{};
    if (writes && losses != nullptr) losses[row] = loss;
    if (writes && normalizers.data != nullptr) normalizers[row] = {gradient.student, gradient.teacher};
    return gradient;
  }
};

// It follows a pass of DistillObjective, which finds its `normalizers`.
struct JsdObjective {
  using Fold = JsdFold;
  using Gradient = DistillGradient;
  struct Sample {};

  softmax::Span span;
  softmax::LiveRows mask;
  Distillation sides;
  softmax::Mixture mixture;
  float gradient_factor;
  Strided<const Normalizers> normalizers{};
  float* losses = nullptr;

  [[nodiscard]] ARCWELD_INLINE OpenRow<Fold> open(int64_t row) const {
    return {{sides, mixture, normalizers[row]}, mask[row]};
  }
  [[nodiscard]] ARCWELD_INLINE static Sample sample(int64_t /*row*/) { return {}; }

  [[nodiscard]] ARCWELD_INLINE Gradient close(int64_t row, const OpenRow<Fold>& opened, const Sample& /*sample*/,
                                              const Fold::Summary& summary, float weight, bool writes) const {
    if (writes) losses[row] = not_negative(summary.divergence) * kLn2;
    return opened.is_live ? opened.fold.conclude(summary, weight * gradient_factor, span.count) : Gradient{};
  }
};

}  // namespace arcweld::loss
