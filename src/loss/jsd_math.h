// The sum of a row's Jensen-Shannon divergence. Its terms need both softmaxes whole, so it is a pass of its own.
#pragma once

#include "loss/distill_gradient.h"

namespace arcweld::loss {

struct alignas(16) Normalizers {
  Normalizer student;
  Normalizer teacher;
};

// In bits.
struct alignas(16) JsdSummary {
  float divergence = 0;
  float excess = 0;        // The sum of p * log2(p / m), but for a confident student's likeliest token.
  float at_likeliest = 0;  // That token's log2(p / m).
  float unused = 0;
};

// How one row's columns are summed.
struct JsdFold : Distillation {
  using Summary = JsdSummary;

  softmax::Mixture mixture;
  Normalizers row;

  template <class Tile>
  ARCWELD_INLINE void add(Summary& summary, Tile& tile) const {
    with_teacher_logits(tile,
                        [&] { merge(summary, mixture.student_is_lesser ? sum_of<true>(tile) : sum_of<false>(tile)); });
  }

  ARCWELD_INLINE static void merge(Summary& summary, const Summary& other) {
    summary.divergence += other.divergence;
    summary.excess += other.excess;
    summary.at_likeliest += other.at_likeliest;
  }

  // Leaves every lane of a warp with the merger of all their summaries.
  template <class Lanes>
  ARCWELD_INLINE static void merge_lanes(Summary& summary, Lanes lanes) {
    summary = {lanes.sum(summary.divergence), lanes.sum(summary.excess), lanes.sum(summary.at_likeliest)};
  }

  // From a whole row's summary. `slope` is d loss / d z's factor.
  [[nodiscard]] ARCWELD_INLINE DistillGradient conclude(const Summary& sums, float slope, int columns) const {
    const float doubt = -expm1f(-kLn2 * row.student.log2_sum);
    const float excess = std::isnan(sums.divergence) ? kNaN : sums.excess;
    DistillGradient result{*this, columns, row.student, row.teacher};
    result.is_jsd = true;
    result.student_is_lesser = mixture.student_is_lesser;
    result.slope = slope * mixture.student_share() * kLn2;
    result.mass = mixture.lesser_share;
    result.divergence = fmaf(1 - doubt, sums.at_likeliest, excess);
    result.at_likeliest = (1 - doubt) * fmaf(doubt, sums.at_likeliest, -excess);
    return result;
  }

 private:
  // GCC won't vectorise a choice of sides that it can't fold.
  template <bool kStudentIsLesser, class Tile>
  [[nodiscard]] ARCWELD_INLINE Summary sum_of(const Tile& tile) const {
    const softmax::Mixture fixed{mixture.lesser_share, kStudentIsLesser};
    const ScoreMap student_map{.log2_factor = student_factor};
    const ScoreMap teacher_map{.log2_factor = teacher_factor};
    const float likeliest = is_confident(row.student) ? row.student.max : kNaN;
    TileSum divergence;
    TileSum excess;
    TileSum at_likeliest;
    sum_over_tile(tile.size(), [&](int i, int lane) {
      const softmax::Mixture::Token token = fixed.at(row.student.log2_probability(tile.logits[i], student_map),
                                                     row.teacher.log2_probability(tile.teacher[i], teacher_map));
      const bool is_likeliest = tile.logits[i] == likeliest;
      divergence[lane] += token.divergence;
      excess[lane] = is_likeliest ? excess[lane] : fmaf(token.student, token.student_excess, excess[lane]);
      at_likeliest[lane] = is_likeliest ? token.student_excess : at_likeliest[lane];
    });
    return {divergence.total(), excess.total(), at_likeliest.total()};
  }
};

}  // namespace arcweld::loss
