// What every kind of distillation shares: its two sides, and the gradient that it saves for each row.
#pragma once

#include "loss/tile.h"
#include "softmax/jsd.h"

namespace arcweld::loss {

// A student is confident if its sum is less than this above 1. Otherwise, rounding costs 1 - p little.
inline constexpr float kLeastDoubt = 1.0F / 64;

// log2(1 + x) exceeds a small x, so such a student's sum is confident too.
ARCWELD_INLINE bool is_confident(const Normalizer& student) { return student.log2_sum < kLeastDoubt; }

// For a divergence that rounding may have taken below 0. It keeps a NaN.
ARCWELD_INLINE float not_negative(float divergence) { return divergence < 0 ? 0.0F : divergence; }

// What forward and backward both need to know of the two sides.
struct Distillation {
  static constexpr bool kHasTeacher = true;

  float student_factor = 0;  // As `ScoreMap::log2_factor`.
  float teacher_factor = 0;
  bool is_reverse = false;
  bool has_probabilities = false;
  bool is_jsd = false;
  bool student_is_lesser = false;  // Of a JSD's `Mixture`.

  template <Form kForm>
  ARCWELD_INLINE void narrow() {
    if (kForm == Form::kAny) return;
    is_reverse = kForm == Form::kReverse;
    is_jsd = kForm == Form::kJsd;
    if (kForm != Form::kJsd) has_probabilities = false;
  }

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
  float mass = 0;          // The sum of the teacher's probabilities, or a JSD's lesser share.
  float divergence = 0;    // In bits: the row's loss, or a JSD's KL(p, m).
  float at_likeliest = 0;  // A confident student's gradient there, less `slope`.

  ARCWELD_INLINE void weigh(float upstream) { slope *= upstream; }

  template <class Tile>
  ARCWELD_INLINE void replace_logits(Tile& tile) const {
    int likeliest = -1;
    if (is_confident(student) && tile_max(tile.logits, tile.size(), -kInfinity) == student.max) {
      ARCWELD_OVER_TILE(reduction(max : likeliest))
      for (int i = 0; i < tile.size(); ++i) likeliest = tile.logits[i] == student.max ? i : likeliest;
    }
    differentiate(tile);
    if (likeliest < 0) return;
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
    if (is_jsd) {
      const softmax::Mixture mixture{mass, student_is_lesser};
      return with_teacher_logits(tile, [&] {
        ARCWELD_OVER_TILE()
        for (int i = 0; i < tile.size(); ++i) {
          const float log_p = student.log2_probability(tile.logits[i], student_map);
          const float excess = mixture.at(log_p, teacher.log2_probability(tile.teacher[i], teacher_map)).student_excess;
          tile.logits[i] = slope * fast_exp2(log_p) * (excess - divergence);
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

}  // namespace arcweld::loss
