// The arithmetic of distillation, which needs two softmaxes and one sum across them.
//
// Each kind weighs a difference of logarithms by one side's probabilities: the teacher's, or in reverse KL the
// student's. With w and o for that side's and the other's logits, in bits and less their maxima, the sum across is
//   cross = sum of 2^w * (own_share * w - o),
// where `own_share` is 1 in a KL and 0 in cross-entropy. A teacher's probabilities stand for 2^w as they are,
// with a maximum of 0, or for o by their logarithms.
//
// A confident student's likeliest token plays the part of a target: beside its terms, the others' are rounded away. But
// only the sums tell which token that is. So columns in which one token has nearly all of the student's sum are summed
// once more, without it.
#pragma once

#include "loss/tile.h"

namespace arcweld::loss {

struct alignas(16) DistillSummary {
  struct Side {
    float max = kLowest;
    float sum = 0;
  };

  // The three sums without the student's likeliest token. They mean something only if the student is confident.
  struct Rest {
    float weighing = 0;
    float other = 0;
    float cross = 0;
  };

  Side weighing{};
  Side other{};
  float cross = 0;
  Rest rest{};

  [[nodiscard]] ARCWELD_INLINE DistillSummary with_no_terms() const { return {{weighing.max}, {other.max}}; }
  [[nodiscard]] ARCWELD_INLINE DistillSummary without_likeliest() const {
    return {{weighing.max, rest.weighing}, {other.max, rest.other}, rest.cross};
  }
  ARCWELD_INLINE void set_rest(const DistillSummary& sums) { rest = {sums.weighing.sum, sums.other.sum, sums.cross}; }
};

// A student is confident if its sum is less than this above 1. Otherwise, rounding costs 1 - p little.
inline constexpr float kLeastDoubt = 1.0F / 64;

// What forward and backward both need to know of the two sides.
struct Distillation {
  static constexpr bool kHasTeacher = true;

  float student_factor = 0;  // As `ScoreMap::log2_factor`.
  float teacher_factor = 0;
  bool is_reverse = false;
  bool has_probabilities = false;
  std::uint16_t padding = 0;

  // Each format has its own copy of `use`. Otherwise a GPU would step through the logarithms even to skip them.
  template <class Tile, class Use>
  ARCWELD_INLINE void with_teacher_logits(Tile& tile, const Use& use) const {
    if (!has_probabilities) return use();
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i) tile.teacher[i] = fast_log2(tile.teacher[i]);
    use();
  }

  // What the teacher holds for a banned token.
  [[nodiscard]] ARCWELD_INLINE float banned_teacher() const { return has_probabilities ? 0 : -kInfinity; }
};

struct alignas(16) DistillGradient : Distillation {
  int columns = 0;  // Those before any padding. 0 if the row has no gradient.
  Normalizer student{};
  Normalizer teacher{};
  float slope = 0;
  float mass = 0;          // The sum of the teacher's probabilities, unless `is_reverse`.
  float divergence = 0;    // The row's loss, in bits.
  float at_likeliest = 0;  // A confident student's gradient there, less `slope`.

  ARCWELD_INLINE void weigh(float upstream) { slope *= upstream; }

  template <class Tile>
  ARCWELD_INLINE void replace_logits(Tile& tile) const {
    int likeliest = -1;
    // log2(1 + x) exceeds a small x, so such a student is confident.
    const bool is_confident = student.log2_sum < kLeastDoubt;
    if (is_confident) {
      ARCWELD_OVER_TILE(reduction(max : likeliest))
      for (int i = 0; i < tile.size(); ++i) likeliest = tile.logits[i] == student.max ? i : likeliest;
    }
    differentiate(tile);
    if (!is_confident) return;
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i) tile.logits[i] = i == likeliest ? slope * at_likeliest : tile.logits[i];
  }

 private:
  template <class Tile>
  ARCWELD_INLINE void differentiate(Tile& tile) const {
    const ScoreMap student_map{.log2_factor = student_factor};
    const ScoreMap teacher_map{.log2_factor = teacher_factor};
    if (is_reverse) {
      const Normalizer raised{teacher.max, teacher.log2_sum - divergence};
      return with_teacher_logits(tile, [&] {
        ARCWELD_OVER_TILE()
        for (int i = 0; i < tile.size(); ++i) {
          const float log_p = student.log2_probability(tile.logits[i], student_map);
          const float excess = log_p - raised.log2_probability(tile.teacher[i], teacher_map);
          tile.logits[i] = slope * kLn2 * weighed(fast_exp2(log_p), excess);
        }
      });
    }
    if (!has_probabilities) {
      ARCWELD_OVER_TILE()
      for (int i = 0; i < tile.size(); ++i)
        tile.teacher[i] = fast_exp2(teacher.log2_probability(tile.teacher[i], teacher_map));
    }
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i) {
      const float p = fast_exp2(student.log2_probability(tile.logits[i], student_map));
      tile.logits[i] = slope * fmaf(mass, p, -tile.teacher[i]);
    }
  }
};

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

  // Once some columns have been summed, this says whether they must also pass through `add_rest`.
  [[nodiscard]] ARCWELD_INLINE bool is_confident(const Summary& summary) const {
    const float sum = student_of(summary).sum;
    return sum > 0 && sum < 1 + kLeastDoubt;
  }

  // If the `whole` is confident, this is true of only one part, which is confident too.
  [[nodiscard]] ARCWELD_INLINE bool has_likeliest(const Summary& part, const Summary& whole) const {
    return student_of(part).max == student_of(whole).max;
  }

  // Adds the tile to `rest`, but for the likeliest token of `whole`.
  template <class Tile>
  ARCWELD_INLINE void add_rest(Summary& rest, Tile& tile, const Summary& whole) const {
    const float max = student_of(whole).max;
    const float banned = banned_teacher();
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i) {
      tile.teacher[i] = tile.logits[i] == max ? banned : tile.teacher[i];
      tile.logits[i] = tile.logits[i] == max ? -kInfinity : tile.logits[i];
    }
    add(rest, tile);
  }

  ARCWELD_INLINE void merge(Summary& summary, const Summary& other) const {
    const Summary own = summary;
    summary = merged(own, other);
    if (is_confident(summary)) summary.set_rest(merged(share_of_rest(own, summary), share_of_rest(other, summary)));
  }

  // Leaves every lane of a warp with the merger of all their summaries.
  template <class Lanes>
  ARCWELD_INLINE void merge_lanes(Summary& summary, Lanes lanes) const {
    const Summary own = summary;
    summary = merged_lanes(own, lanes);
    if (is_confident(summary)) summary.set_rest(merged_lanes(share_of_rest(own, summary), lanes));
  }

  // That merger, without its rest.
  template <class Lanes>
  [[nodiscard]] ARCWELD_INLINE Summary merged_lanes(Summary own, Lanes lanes) const {
    raise(own, lanes.max(own.weighing.max), lanes.max(own.other.max));
    return {{own.weighing.max, lanes.sum(own.weighing.sum)},
            {own.other.max, lanes.sum(own.other.sum)},
            lanes.sum(own.cross)};
  }

  // From a whole row's summary. `slope` is d loss / d z's factor.
  [[nodiscard]] ARCWELD_INLINE DistillGradient conclude(const Summary& row, float slope, int columns) const {
    const Summary::Side student = student_of(row);
    const Summary::Side teacher = teacher_of(row);
    const Summary rest = is_confident(row) ? row.without_likeliest() : row;
    DistillGradient result{*this};
    result.slope = slope;
    result.student = normalizer_of(student, student_of(rest));
    result.teacher =
        has_probabilities ? Normalizer{teacher.max, -teacher.max} : normalizer_of(teacher, teacher_of(rest));
    result.mass = has_probabilities || teacher.sum == 0 ? teacher.sum : 1;
    if (is_confident(row)) result.at_likeliest = gradient_at_likeliest(row, rest, result.mass);

    const float own_log = is_reverse ? result.student.log2_sum : result.teacher.log2_sum;
    const float other_log = is_reverse ? result.teacher.log2_sum : result.student.log2_sum;
    const float mean = row.cross / row.weighing.sum + fmaf(-own_share, own_log, other_log);
    if (row.weighing.sum != 0) result.divergence = is_reverse ? mean : result.mass * mean;
    const bool has_gradient = student.sum != 0 && (!is_reverse || result.divergence != kInfinity);
    result.columns = has_gradient ? columns : 0;
    return result;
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

  ARCWELD_INLINE static Normalizer normalizer_of(Summary::Side side, Summary::Side rest) {
    return {side.max, side.sum == 0 ? 0 : softmax::log2_of_sum(side.sum, rest.sum)};
  }

  // A row's gradient sums to 0, so this is minus the sum of the other tokens'.
  [[nodiscard]] ARCWELD_INLINE float gradient_at_likeliest(const Summary& row, const Summary& rest, float mass) const {
    const float doubt = student_of(rest).sum / student_of(row).sum;
    if (is_reverse) return kLn2 * fmaf(doubt, row.cross, -rest.cross) / row.weighing.sum;
    return weighed(mass, rest.weighing.sum / row.weighing.sum - doubt);
  }

  [[nodiscard]] ARCWELD_INLINE Summary merged(Summary first, Summary second) const {
    const float weighing_max = fmaxf(first.weighing.max, second.weighing.max);
    const float other_max = fmaxf(first.other.max, second.other.max);
    raise(first, weighing_max, other_max);
    raise(second, weighing_max, other_max);
    return {{weighing_max, first.weighing.sum + second.weighing.sum},
            {other_max, first.other.sum + second.other.sum},
            first.cross + second.cross};
  }

  [[nodiscard]] ARCWELD_INLINE Summary share_of_rest(const Summary& part, const Summary& whole) const {
    return has_likeliest(part, whole) ? part.without_likeliest() : part;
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
