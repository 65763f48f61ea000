// Distillation's arithmetic for one token, shared by every back end: from its summary to its loss, and from the loss's
// gradient to dz. The student's distribution is p, and the teacher's q.
#pragma once

#include "arcweld/loss.h"
#include "head/distill/summary.h"
#include "softmax/jsd.h"

namespace arcweld::head::distill {

using Kind = DistillOptions::Kind;

// Only one token of a row can be this likely, at p > 0.7.
ARCWELD_INLINE bool is_dominant(float log2_p) { return log2_p > -0.5F; }

// What forward learns of a whole row, and backward needs.
//
// Under reverse KL and JSD, dz is in proportion to p * (excess - the mean excess under p), where a column's excess is
// log2(p / q) or log2(p / m). At a dominant token that difference would cancel, so forward finds it without.
struct alignas(16) Row {
  Normalizer student;
  Normalizer teacher;
  float mean_excess = 0;
  float dominant_lean = 0;  // The difference.
  float entropy = 0;        // The student's, if forward gave it.
  int has_gradient = 0;     // Through the loss.
};

// One column of a row.
struct Column {
  float log2_p;
  float log2_q;
  float score;  // The student's.
};

// JSD's sums over some columns, which need the whole row's normalizers. In bits.
struct alignas(16) MixtureSums {
  float divergence = 0;
  float other_excess = 0;  // Weighed by p, and without a dominant token.
  float dominant_excess = 0;
  float unused = 0;

  ARCWELD_INLINE void add(const softmax::Mixture& mixture, const Column& column) {
    const auto [term, excess, p] = mixture.at(column.log2_p, column.log2_q);
    divergence += term;
    other_excess = is_dominant(column.log2_p) ? other_excess : fmaf(p, excess, other_excess);
    dominant_excess = is_dominant(column.log2_p) ? excess : dominant_excess;
  }

  ARCWELD_INLINE void merge(const MixtureSums& other) {
    divergence += other.divergence;
    other_excess += other.other_excess;
    dominant_excess += other.dominant_excess;
  }
};

// All that is needed to turn one token's scores into their gradient. The default gives zeros.
struct alignas(16) Slopes {
  Row row{{0, kInfinity}, {0, kInfinity}};
  float on_loss = 0;  // Both are of the raw logits.
  float on_entropy = 0;

  [[nodiscard]] ARCWELD_INLINE bool are_zero() const { return on_loss == 0 && on_entropy == 0; }
  [[nodiscard]] ARCWELD_INLINE Slopes times(float factor) const { return {row, on_loss * factor, on_entropy * factor}; }
};

struct Objective {
  Kind kind;
  softmax::Mixture mixture;
  ScoreMap student;
  ScoreMap teacher;

  // Whether the teacher is a `Summary`'s first side.
  [[nodiscard]] ARCWELD_INLINE bool teacher_weighs() const {
    return kind == Kind::kForwardKl || kind == Kind::kCrossEntropy;
  }
  [[nodiscard]] ARCWELD_INLINE Factors factors() const {
    return teacher_weighs() ? Factors{teacher.log2_factor, student.log2_factor}
                            : Factors{student.log2_factor, teacher.log2_factor};
  }
  [[nodiscard]] Detail detail(bool wants_entropy) const {
    if (kind == Kind::kReverseKl) return Detail::kLeanAndFirstMoment;
    return wants_entropy || kind == Kind::kCrossEntropy ? Detail::kBothMoments : Detail::kNone;
  }

  ARCWELD_INLINE void merge(Summary& total, const Summary& part) const { total.merge(part, factors()); }
  ARCWELD_INLINE static void merge(MixtureSums& total, const MixtureSums& part) { total.merge(part); }

  // From a whole row's summary. JSD goes on to `add_mixture`.
  [[nodiscard]] ARCWELD_INLINE Row row_of(const Summary& whole) const {
    const Softmax p = teacher_weighs() ? whole.second : whole.first;
    const Softmax q = teacher_weighs() ? whole.first : whole.second;
    const bool is_flat = kind == Kind::kReverseKl ? whole.divergence == kInfinity : q.is_empty();
    return {.student = p.normalizer(),
            .teacher = q.normalizer(),
            .mean_excess = whole.divergence * kLog2E,
            .dominant_lean = whole.lean * kLog2E,
            .entropy = p.entropy(),
            .has_gradient = p.is_empty() || is_flat ? 0 : 1};
  }

  [[nodiscard]] ARCWELD_INLINE float loss_of(const Summary& whole) const {
    return kind == Kind::kCrossEntropy ? whole.divergence + whole.first.entropy() : whole.divergence;
  }

  // Completes the row, and returns its JSD.
  ARCWELD_INLINE static float add_mixture(Row& row, const MixtureSums& whole) {
    // The excesses don't show a teacher's NaN.
    const float doubt = std::isnan(whole.divergence) ? kNaN : -expm1f(-kLn2 * row.student.log2_sum);
    row.mean_excess = fmaf(1 - doubt, whole.dominant_excess, whole.other_excess);
    row.dominant_lean = fmaf(doubt, whole.dominant_excess, -whole.other_excess);
    return kLn2 * at_least_zero(whole.divergence);
  }

  [[nodiscard]] ARCWELD_INLINE Slopes slopes(const Row& row, float grad_loss, float grad_entropy) const {
    const float of_excess = kind == Kind::kJsd ? kLn2 * mixture.student_share() : kLn2;
    const float on_loss = grad_loss * student.gradient_factor * (teacher_weighs() ? 1 : of_excess);
    return {row, row.has_gradient != 0 ? on_loss : 0, grad_entropy * student.gradient_factor};
  }

  // About the largest that any |dz| of the row can be.
  [[nodiscard]] ARCWELD_INLINE float bound(const Slopes& slopes) const {
    const float teacher_share = kind == Kind::kJsd && !mixture.student_is_lesser ? mixture.lesser_share : 1;
    const float of_loss = teacher_weighs() ? 1 : fmaf(teacher_share, kLog2E, fabsf(slopes.row.mean_excess));
    return weighed(fabsf(slopes.on_loss), of_loss) + fabsf(slopes.on_entropy) * (1 + slopes.row.entropy);
  }

  [[nodiscard]] ARCWELD_INLINE Column column(const Row& row, float student_score, float teacher_score) const {
    return {row.student.log2_probability(student_score, student), row.teacher.log2_probability(teacher_score, teacher),
            student_score};
  }

  // `update(change)` is to replace the dz of each of some columns by `change(column, dz)`. Only the first update reads
  // `log2_q`, and it doesn't read dz, so dz may take the place of the teacher's scores.
  template <class Update>
  ARCWELD_INLINE void differentiate(const Slopes& slopes, bool has_entropy, const Update& update) const {
    const Row& row = slopes.row;
    // Each step is a branch of its own, which has a GPU update its registers in place.
    if (teacher_weighs()) {
      update([&](const Column& at, float /*dz*/) { return slopes.on_loss * difference(at.log2_p, at.log2_q); });
    }
    if (kind == Kind::kReverseKl) update([](const Column& at, float /*dz*/) { return at.log2_p - at.log2_q; });
    if (kind == Kind::kJsd) {
      update([&](const Column& at, float /*dz*/) { return mixture.at(at.log2_p, at.log2_q).student_excess; });
    }
    if (!teacher_weighs()) {
      update([&](const Column& at, float excess) {
        const float lean = is_dominant(at.log2_p) ? row.dominant_lean : excess - row.mean_excess;
        return weighed(slopes.on_loss * fast_exp2(at.log2_p), lean);
      });
    }
    if (has_entropy) {
      update([&](const Column& at, float dz) {
        return fmaf(-slopes.on_entropy * fast_exp2(at.log2_p), fmaf(finite_log(at.log2_p), kLn2, row.entropy), dz);
      });
    }
    if (student.is_capped()) update([](const Column& at, float dz) { return dz * ScoreMap::cap_derivative(at.score); });
  }

 private:
  // p - q, to its own precision.
  ARCWELD_INLINE static float difference(float log2_p, float log2_q) {
    const float q = fast_exp2(log2_q);
    const float x = log2_p - log2_q;
    const float near = q * x * fmaf(fmaf(x, kLn2 * kLn2 * kLn2 / 6, kLn2 * kLn2 / 2), x, kLn2);
    return fabsf(x) < kSeriesReach / 2 ? near : fast_exp2(log2_p) - q;
  }
};

}  // namespace arcweld::head::distill
