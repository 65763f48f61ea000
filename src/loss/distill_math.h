// The arithmetic of distillation, which needs two softmaxes and one sum across them.
//
// Each kind weighs a difference of logarithms by one side's probabilities: the teacher's, or in reverse KL the
// student's. With w and o for that side's and the other's logits, in bits and less their maxima, the sum across is
//   cross = sum of 2^w * (own_share * w - o),
// where `own_share` is 1 in a KL and 0 in cross-entropy. A teacher's probabilities stand for 2^w as they are,
// with a maximum of 0, or for o by their logarithms.
//
// Two kinds of columns are summed once more, since only their sums tell that they need it.
//
// A confident student's likeliest token plays the part of a target: beside its terms, the others' are rounded away. So
// columns in which one token has nearly all of the student's sum are summed without it, and it is kept apart.
//
// Between nearly equal sides, a KL is a small difference of `cross` and two logarithms. With d = (o - w) * ln 2, such
// columns also get a sum that is of second order from the start:
//   curve = sum of 2^w * (e^d - 1 - d).
// If o is shifted so that d's mean is 0, the KL is log(1 + curve / sum of 2^w).
#pragma once

#include "loss/distill_gradient.h"

namespace arcweld::loss {

struct alignas(16) DistillSummary {
  struct Side {
    float max = kLowest;
    float sum = 0;
  };

  Side weighing{};
  Side other{};
  float cross = 0;
  float curve = kInfinity;  // Not finite unless the sides are near.
  int is_apart = 0;         // Whether the token of the student's maximum is in the maxima, but in none of the sums.
  float apart_teacher = 0;  // What the teacher holds for it.

  [[nodiscard]] ARCWELD_INLINE DistillSummary with_no_terms() const { return {{weighing.max}, {other.max}}; }
};

// e^d - 1 - d by its series, or infinity where that is off by more than 1e-5.
ARCWELD_INLINE float curve_at(float d) {
  const float series = d * d * fmaf(d, fmaf(d, fmaf(d, 1.0F / 120, 1.0F / 24), 1.0F / 6), 0.5F);
  return fabsf(d) < 0.25F ? series : kInfinity;
}

// How one row's columns are summed.
struct DistillFold : Distillation {
  using Summary = DistillSummary;

  float own_share = 0;

  template <class Tile>
  ARCWELD_INLINE void add(Summary& summary, Tile& tile) const {
    const float* teacher = tile.teacher;
    const auto given = [=](int i) { return teacher[i]; };
    if (is_reverse) {
      with_teacher_logits(tile, [&] { add_logits(summary, tile.logits, teacher, tile.size()); });
    } else if (!has_probabilities) {
      add_logits(summary, teacher, tile.logits, tile.size());
    } else if (own_share == 0) {
      add_terms(summary, 0, tile.logits, tile.size(), given, [](int) { return 0.0F; });
    } else {
      add_terms(summary, 0, tile.logits, tile.size(), given, [=](int i) { return fast_log2(teacher[i]); });
    }
  }

  // Once some columns have been summed, this says whether they must also pass through `add_rest`...
  [[nodiscard]] ARCWELD_INLINE bool is_confident(const Summary& summary) const {
    const float sum = student_of(summary).sum;
    return sum > 0 && sum < 1 + kLeastDoubt;
  }

  // ...and this, after that, whether through `curve_of`. It only saves time: far sides get an infinite curve.
  [[nodiscard]] ARCWELD_INLINE bool is_near(const Summary& summary) const {
    constexpr float kWidestShift = 0.25F;
    constexpr float kLargestKl = 1.0F / 2048;
    if (own_share == 0 || has_probabilities) return false;
    const float sum = summary.weighing.sum;
    if (sum == 0) return summary.is_apart != 0;
    const float mean = summary.cross * fast_reciprocal(sum);
    return fabsf(mean) < kWidestShift && mean + fast_log2(summary.other.sum * fast_reciprocal(sum)) < kLargestKl;
  }

  // If the `whole` is confident, this is true of only one part.
  [[nodiscard]] ARCWELD_INLINE bool has_likeliest(const Summary& part, const Summary& whole) const {
    return student_of(part).max == student_of(whole).max;
  }

  // Adds the tile to `rest`, which has its final maxima, and sets the likeliest token apart if it is there.
  template <class Tile>
  ARCWELD_INLINE void add_rest(Summary& rest, Tile& tile) const {
    const float max = student_of(rest).max;
    if (tile_max(tile.logits, tile.size(), -kInfinity) == max) {
      rest.is_apart = 1;
      for (int i = 0; i < tile.size(); ++i) {
        if (tile.logits[i] != max) continue;
        rest.apart_teacher = tile.teacher[i];
        tile.teacher[i] = banned_teacher();
        tile.logits[i] = -kInfinity;
      }
    }
    add(rest, tile);
  }

  // What the tile adds to the curve of `whole`. If the sides are near, a token that is apart has d = 0.
  template <class Tile>
  [[nodiscard]] ARCWELD_INLINE float curve_of(const Tile& tile, const Summary& whole) const {
    const float student_max = student_of(whole).max;
    const float teacher_max = teacher_of(whole).max;
    TileSum curve;
    sum_over_tile(tile.size(), [&](int i, int lane) {
      const float student = (tile.logits[i] - student_max) * student_factor;
      const float teacher = (tile.teacher[i] - teacher_max) * teacher_factor;
      const float w = is_reverse ? student : teacher;
      const float o = is_reverse ? teacher : student;
      const float term = fast_exp2(w) * curve_at((o - w) * kLn2);
      curve[lane] += vanishes(w, o) ? 0.0F : term;
    });
    return curve.total();
  }

  ARCWELD_INLINE void merge(Summary& summary, const Summary& other) const {
    const Summary maxima{{fmaxf(summary.weighing.max, other.weighing.max)},
                         {fmaxf(summary.other.max, other.other.max)}};
    const bool are_tied = student_of(summary).max == student_of(other).max;
    const Summary first = restated(summary, maxima, !are_tied);
    const Summary second = restated(other, maxima, !are_tied);
    summary = {{maxima.weighing.max, first.weighing.sum + second.weighing.sum},
               {maxima.other.max, first.other.sum + second.other.sum},
               first.cross + second.cross,
               first.curve + second.curve,
               first.is_apart + second.is_apart,
               first.apart_teacher + second.apart_teacher};
  }

  // Leaves every lane of a warp with the merger of all their summaries.
  template <class Lanes>
  ARCWELD_INLINE void merge_lanes(Summary& summary, Lanes lanes) const {
    if (!lanes.any(summary.is_apart != 0 || summary.curve < kInfinity)) {
      summary = merged_lanes(summary, lanes);
      return;
    }
    const Summary maxima{{lanes.max(summary.weighing.max)}, {lanes.max(summary.other.max)}};
    const Summary own =
        restated(summary, maxima, lanes.sum(has_likeliest(summary, maxima) ? summary.is_apart : 0) == 1);
    summary = sum_lanes(own, lanes);
    summary.curve = lanes.sum(own.curve);
    summary.is_apart = lanes.sum(own.is_apart);
    summary.apart_teacher = std::bit_cast<float>(lanes.sum(std::bit_cast<int>(own.apart_teacher)));
  }

  // That merger, of summaries that have no curve and nothing apart.
  template <class Lanes>
  [[nodiscard]] ARCWELD_INLINE Summary merged_lanes(Summary own, Lanes lanes) const {
    raise(own, lanes.max(own.weighing.max), lanes.max(own.other.max));
    return sum_lanes(own, lanes);
  }

  // Restates a summary against maxima that are no lower.
  ARCWELD_INLINE void raise(Summary& summary, float weighing_max, float other_max) const {
    const float own_shift = softmax::finite_log((summary.weighing.max - weighing_max) * weighing_factor());
    const float other_shift = softmax::finite_log((summary.other.max - other_max) * other_factor());
    const float scale = fast_exp2(own_shift);
    summary.cross = weighed(scale, fmaf(fmaf(own_share, own_shift, -other_shift), summary.weighing.sum, summary.cross));
    summary.weighing = {weighing_max, summary.weighing.sum * scale};
    summary.other = {other_max, summary.other.sum * fast_exp2(other_shift)};
  }

  struct Conclusion {
    float loss = 0;
    DistillGradient gradient{};
  };

  // From a whole row's summary. `slope` is d loss / d z's factor.
  [[nodiscard]] ARCWELD_INLINE Conclusion conclude(const Summary& rest, float slope, int columns) const {
    const Summary row = rest.is_apart != 0 ? with_likeliest(rest) : rest;
    const Summary::Side student = student_of(row);
    const Summary::Side teacher = teacher_of(row);
    DistillGradient result{*this};
    result.slope = slope;
    result.student = normalizer_of(student, student_of(rest));
    result.teacher =
        has_probabilities ? Normalizer{teacher.max, -teacher.max} : normalizer_of(teacher, teacher_of(rest));
    result.mass = has_probabilities || teacher.sum == 0 ? teacher.sum : 1;
    if (rest.is_apart != 0) result.at_likeliest = gradient_at_likeliest(row, rest, result.mass);
    if (row.weighing.sum != 0) result.divergence = divergence_of(row, result);
    const bool has_gradient = student.sum != 0 && (!is_reverse || result.divergence != kInfinity);
    result.columns = has_gradient ? columns : 0;
    return {loss_of(row, result.divergence), result};
  }

 private:
  [[nodiscard]] ARCWELD_INLINE float weighing_factor() const { return is_reverse ? student_factor : teacher_factor; }
  [[nodiscard]] ARCWELD_INLINE float other_factor() const { return is_reverse ? teacher_factor : student_factor; }

  [[nodiscard]] ARCWELD_INLINE Summary::Side student_of(Summary sums) const {
    return is_reverse ? sums.weighing : sums.other;
  }
  [[nodiscard]] ARCWELD_INLINE Summary::Side teacher_of(Summary sums) const {
    return is_reverse ? sums.other : sums.weighing;
  }

  // Whether 2^w and 2^o are both 0, so that it doesn't matter how far apart they are.
  ARCWELD_INLINE static bool vanishes(float w, float o) { return w < -126 && o < -126; }

  ARCWELD_INLINE static Normalizer normalizer_of(Summary::Side side, Summary::Side rest) {
    return {side.max, side.sum == 0 ? 0 : softmax::log2_of_sum(side.sum, rest.sum)};
  }

  // In bits. It has the normalizers' rounding errors, and so takes them out of a reverse KL's gradient.
  [[nodiscard]] ARCWELD_INLINE float divergence_of(const Summary& row, const DistillGradient& sides) const {
    const float own_log = is_reverse ? sides.student.log2_sum : sides.teacher.log2_sum;
    const float other_log = is_reverse ? sides.teacher.log2_sum : sides.student.log2_sum;
    const float mean = row.cross / row.weighing.sum + fmaf(-own_share, own_log, other_log);
    return is_reverse ? mean : sides.mass * mean;
  }

  [[nodiscard]] ARCWELD_INLINE float loss_of(const Summary& row, float divergence) const {
    if (row.curve < kInfinity) {
      const float centred = shifted_curve(row, row.cross / row.weighing.sum) / row.weighing.sum;
      if (centred < kInfinity) return log1pf(not_negative(centred));
    }
    return kLn2 * (has_probabilities ? divergence : not_negative(divergence));
  }

  // A row's gradient sums to 0, so this is minus the sum of the other tokens'.
  [[nodiscard]] ARCWELD_INLINE float gradient_at_likeliest(const Summary& row, const Summary& rest, float mass) const {
    const float doubt = student_of(rest).sum / student_of(row).sum;
    if (is_reverse) return kLn2 * fmaf(doubt, row.cross, -rest.cross) / row.weighing.sum;
    return weighed(mass, rest.weighing.sum / row.weighing.sum - doubt);
  }

  // Adds the token that is apart to the sums.
  [[nodiscard]] ARCWELD_INLINE Summary with_likeliest(const Summary& rest) const {
    const float held = rest.apart_teacher;
    const float teacher = ((has_probabilities ? fast_log2(held) : held) - teacher_of(rest).max) * teacher_factor;
    const float power = has_probabilities && !is_reverse ? held : fast_exp2(teacher);
    const float weight = is_reverse ? 1 : power;
    const float gap = is_reverse ? -teacher : weighed(own_share, teacher);
    return {{rest.weighing.max, rest.weighing.sum + weight},
            {rest.other.max, rest.other.sum + (is_reverse ? power : 1)},
            rest.cross + weighed(weight, gap),
            fmaf(weight, curve_at(-gap * kLn2), rest.curve)};
  }

  // The curve, had `shift` been added to each o.
  ARCWELD_INLINE static float shifted_curve(const Summary& sums, float shift) {
    const float own = curve_at(shift * kLn2);
    const float growth = fmaf(shift, kLn2, own);
    return fmaf(own, sums.weighing.sum, fmaf(growth, fmaf(-kLn2, sums.cross, sums.curve), sums.curve));
  }

  // As `raise`, with the curve. A token stays apart if it is the student's likeliest under `maxima`, and `is_alone`.
  [[nodiscard]] ARCWELD_INLINE Summary restated(Summary part, const Summary& maxima, bool is_alone) const {
    if (part.is_apart != 0 && !(is_alone && has_likeliest(part, maxima))) part = with_likeliest(part);
    const float own_shift = (part.weighing.max - maxima.weighing.max) * weighing_factor();
    const float other_shift = (part.other.max - maxima.other.max) * other_factor();
    part.curve =
        vanishes(own_shift, other_shift) ? 0 : fast_exp2(own_shift) * shifted_curve(part, other_shift - own_shift);
    raise(part, maxima.weighing.max, maxima.other.max);
    return part;
  }

  template <class Lanes>
  ARCWELD_INLINE static Summary sum_lanes(const Summary& own, Lanes lanes) {
    return {{own.weighing.max, lanes.sum(own.weighing.sum)},
            {own.other.max, lanes.sum(own.other.sum)},
            lanes.sum(own.cross)};
  }

  ARCWELD_INLINE void add_logits(Summary& summary, const float* weighing, const float* other, int size) const {
    const float max = tile_max(weighing, size, summary.weighing.max);
    const auto w = [=, factor = weighing_factor()](int i) { return (weighing[i] - max) * factor; };
    add_terms(summary, max, other, size, [=](int i) { return fast_exp2(w(i)); }, w);
  }

  // `weight_at(i)` is 2^w, and `log_at(i)` is w.
  template <class WeightAt, class LogAt>
  ARCWELD_INLINE void add_terms(Summary& summary, float weighing_max, const float* other, int size, WeightAt weight_at,
                                LogAt log_at) const {
    const float other_max = tile_max(other, size, summary.other.max);
    raise(summary, weighing_max, other_max);

    const float other_scale = other_factor();
    TileSum weighing_sum;
    TileSum other_sum;
    TileSum cross;
    sum_over_tile(size, [=, *this, &weighing_sum, &other_sum, &cross](int i, int lane) {
      const float o = (other[i] - other_max) * other_scale;
      const float weight = weight_at(i);
      weighing_sum[lane] += weight;
      other_sum[lane] += fast_exp2(o);
      cross[lane] = weight == 0 ? cross[lane] : fmaf(weight, fmaf(own_share, log_at(i), -o), cross[lane]);
    });
    summary.weighing.sum += weighing_sum.total();
    summary.other.sum += other_sum.total();
    summary.cross += cross.total();
  }
};

}  // namespace arcweld::loss
