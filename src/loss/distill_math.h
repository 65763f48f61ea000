// The arithmetic of distillation, which needs two softmaxes and one sum across them.
//
// Each kind weighs a difference of logarithms by one side's probabilities: the teacher's, or in reverse KL the
// student's. With w and o for that side's and the other's logits, in bits and less their maxima, the sum across is
//   cross = sum of 2^w * (own_share * w - o),
// where `own_share` is 1 in a KL and 0 in cross-entropy. A teacher's probabilities stand for 2^w as they are,
// with a maximum of 0, or for o by their logarithms.
#pragma once

#include "loss/tile.h"

namespace arcweld::loss {

struct alignas(16) DistillSummary {
  struct Side {
    float max = kLowest;
    float sum = 0;
  };

  Side weighing{};
  Side other{};
  float cross = 0;
  float unused[3] = {};
};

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

// A weight of 0 removes its term, even an infinite or undefined one.
ARCWELD_INLINE float weighed(float weight, float term) { return weight == 0 ? 0.0F : weight * term; }

struct alignas(16) DistillGradient : Distillation {
  int columns = 0;  // Those before any padding. 0 if the row has no gradient.
  Normalizer student{};
  Normalizer teacher{};
  float slope = 0;
  float mass = 0;        // The sum of the teacher's probabilities, unless `is_reverse`.
  float divergence = 0;  // The row's loss, in bits.
  float unused = 0;

  ARCWELD_INLINE void weigh(float upstream) { slope *= upstream; }

  template <class Tile>
  ARCWELD_INLINE void replace_logits(Tile& tile) const {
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

  ARCWELD_INLINE void merge(Summary& summary, Summary other) const {
    const float weighing_max = fmaxf(summary.weighing.max, other.weighing.max);
    const float other_max = fmaxf(summary.other.max, other.other.max);
    raise(summary, weighing_max, other_max);
    raise(other, weighing_max, other_max);
    summary.weighing.sum += other.weighing.sum;
    summary.other.sum += other.other.sum;
    summary.cross += other.cross;
  }

  // Leaves every lane of a warp with the merger of all their summaries.
  template <class Lanes>
  ARCWELD_INLINE void merge_lanes(Summary& summary, Lanes lanes) const {
    raise(summary, lanes.max(summary.weighing.max), lanes.max(summary.other.max));
    summary.weighing.sum = lanes.sum(summary.weighing.sum);
    summary.other.sum = lanes.sum(summary.other.sum);
    summary.cross = lanes.sum(summary.cross);
  }

  // From a whole row's summary. `slope` is d loss / d z's factor.
  [[nodiscard]] ARCWELD_INLINE DistillGradient conclude(const Summary& row, float slope, int columns) const {
    const Summary::Side student = is_reverse ? row.weighing : row.other;
    const Summary::Side teacher = is_reverse ? row.other : row.weighing;
    DistillGradient result{*this};
    result.slope = slope;
    result.student = normalizer_of(student);
    result.teacher = has_probabilities ? Normalizer{teacher.max, -teacher.max} : normalizer_of(teacher);
    result.mass = has_probabilities || teacher.sum == 0 ? teacher.sum : 1;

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

  ARCWELD_INLINE static Normalizer normalizer_of(Summary::Side side) {
    return {side.max, side.sum == 0 ? 0 : log2f(side.sum)};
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
