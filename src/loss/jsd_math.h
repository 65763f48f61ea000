// The sum of a row's Jensen-Shannon divergence. Its terms need both softmaxes whole, so it is a pass of its own.
//
// Over half of `Mixture::at` keeps the digits of small terms, and handles banned tokens. Where the sides are far apart,
// small terms don't count. So tiles are summed by the plain formula, until one's sum shows that this isn't enough.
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

  struct PlainSum {
    Summary sums;
    float margin;  // Its total over a tile is for `is_far`.
  };

  // A smaller share keeps the mixture so near to one side that the plain formula loses digits of the gradient.
  [[nodiscard]] ARCWELD_INLINE bool may_be_far() const { return mixture.lesser_share > 1.0F / 16; }

  // Whether a tile's plain sum stands for `add`. A banned token, or a ratio that overflows, leaves a NaN or -inf.
  ARCWELD_INLINE static bool is_far(float margin) { return margin >= 0; }

  template <class Tile>
  [[nodiscard]] ARCWELD_INLINE PlainSum sum_plainly(Tile& tile) const {
    PlainSum result{};
    with_teacher_logits(tile,
                        [&] { result = mixture.student_is_lesser ? plain_sum<true>(tile) : plain_sum<false>(tile); });
    return result;
  }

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
  // In bits for each unit of the mixture's mass. A plain term is within about 2^-22 of that mass, and so the sum is as
  // accurate as `Mixture::at` is where its series end.
  static constexpr float kLeastFarDivergence = 1.0F / 64;

  template <bool kStudentIsLesser, class Tile>
  [[nodiscard]] ARCWELD_INLINE PlainSum plain_sum(const Tile& tile) const {
    const ScoreMap student_map{.log2_factor = student_factor};
    const ScoreMap teacher_map{.log2_factor = teacher_factor};
    const float lesser_share = mixture.lesser_share;
    const float greater_share = 1 - lesser_share;
    TileSum lesser_mass;
    TileSum greater_mass;
    TileSum lesser_kl;  // Against the mixture.
    TileSum greater_kl;
    sum_over_tile(tile.size(), [&](int i, int lane) {
      const float log2_p = row.student.log2_probability(tile.logits[i], student_map);
      const float log2_q = row.teacher.log2_probability(tile.teacher[i], teacher_map);
      const float log2_lesser = kStudentIsLesser ? log2_p : log2_q;
      const float log2_greater = kStudentIsLesser ? log2_q : log2_p;
      const float gap = log2_lesser - log2_greater;
      const float log2_rise = fast_log2(fmaf(lesser_share, fast_exp2(gap), greater_share));
      const float lesser = fast_exp2(log2_lesser);
      const float greater = fast_exp2(log2_greater);
      lesser_mass[lane] += lesser;
      greater_mass[lane] += greater;
      lesser_kl[lane] = fmaf(lesser, gap - log2_rise, lesser_kl[lane]);
      greater_kl[lane] = fmaf(greater, -log2_rise, greater_kl[lane]);
    });
    const auto mixed = [=](const TileSum& lesser, const TileSum& greater) {
      return fmaf(lesser_share, lesser.total(), greater_share * greater.total());
    };
    const float divergence = mixed(lesser_kl, greater_kl);
    const float margin = fmaf(-kLeastFarDivergence, mixed(lesser_mass, greater_mass), divergence);
    const bool has_likeliest =
        is_confident(row.student) && (kStudentIsLesser ? lesser_mass : greater_mass).total() > 0.5F;
    return {{divergence, (kStudentIsLesser ? lesser_kl : greater_kl).total()}, has_likeliest ? -kInfinity : margin};
  }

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
