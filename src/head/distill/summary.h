// What some of a row's columns say of two softmaxes, and of the KL divergence of the first from the second.
//
// Summed as the mean of log(first / second), a small divergence would be the difference of large numbers. So each
// column adds a term that is of second order and not negative, and parts merge by KL's chain rule, whose terms are of
// that form too. An error in a logarithm is then multiplied by the logarithm, and equal sides give exactly 0.
//
// A softmax's likeliest token is kept apart, as a target is: beside its term of 1, the others' would be rounded away.
#pragma once

#include "core/lane_sum.h"
#include "softmax/math.h"

namespace arcweld::head::distill {

using softmax::finite_log;
using softmax::Normalizer;
using softmax::ScoreMap;
using softmax::weighed;

// Below this many bits, a series stands in for a difference of exponentials.
inline constexpr float kSeriesReach = 1.0F / 16;

// A logarithm that `weight` may multiply: if that is 0, any that is finite and beyond a series' reach.
ARCWELD_INLINE float weighable(float weight, float log) { return weight == 0 ? 1.0F : log; }

// a * ln(a / b) - a + b, from a `weighable` logarithm.
ARCWELD_INLINE float divergence_term(float a, float b, float log2_ratio) {
  const float weighted = a * log2_ratio;
  const float near = weighted * log2_ratio * fmaf(log2_ratio, -kLn2 * kLn2 * kLn2 / 6, kLn2 * kLn2 / 2);
  return fabsf(log2_ratio) < kSeriesReach ? near : fmaf(weighted, kLn2, b - a);
}

// 1 for a negative logarithm, and 0 for 0. A GPU has too few predicates to compare every column.
ARCWELD_INLINE float is_below_max(float log) {
#ifdef __CUDA_ARCH__
  return __saturatef(log * kLowest);
#else
  return log < 0 ? 1.0F : 0.0F;
#endif
}

// Exactly 0 for equal numbers.
ARCWELD_INLINE float log2_of_ratio(float a, float b) { return a == b ? 0.0F : fast_log2(a * fast_reciprocal(b)); }

// It keeps a NaN.
ARCWELD_INLINE float at_least_zero(float value) { return value < 0 ? 0.0F : value; }

// One side's sums of e = 2^log, where log is in bits below `max`. The default is of no columns.
struct Softmax {
  float max = kLowest;
  float rest = -1;   // The sum of e, less the likeliest token's 1.
  float moment = 0;  // Of e * log, for the entropy.

  [[nodiscard]] ARCWELD_INLINE float sum() const { return 1 + rest; }
  [[nodiscard]] ARCWELD_INLINE bool is_empty() const { return rest == -1; }
  [[nodiscard]] ARCWELD_INLINE Normalizer normalizer() const { return {max, is_empty() ? 0 : log1pf(rest) * kLog2E}; }
  [[nodiscard]] ARCWELD_INLINE float entropy() const {
    return is_empty() ? 0 : fmaf(-kLn2, moment / sum(), log1pf(rest));
  }
};

// The two sides' `ScoreMap::log2_factor`.
struct Factors {
  float first;
  float second;
};

struct alignas(16) Summary {
  Softmax first;
  Softmax second;
  float divergence = 0;  // In nats, between the two as normalised over these columns.
  // ln(first / second) at the first's likeliest token, less `divergence`. A confident side's gradient is made of it.
  float lean = 0;

  ARCWELD_INLINE void merge(const Summary& other, Factors factors) {
    const bool is_beaten = other.first.max > first.max;
    const Joined firsts(first, other.first, factors.first);
    const Joined seconds(second, other.second, factors.second);
    const Part own(*this, firsts, seconds, 0);
    const Part added(other, firsts, seconds, 1);
    const float gap = own.mean_log_ratio - added.mean_log_ratio;
    lean = is_beaten ? other.lean - weighed(own.share, gap) : lean + weighed(added.share, gap);
    divergence = firsts.whole.is_empty() ? 0 : at_least_zero(own.divergence + added.divergence);
    first = firsts.whole;
    second = seconds.whole;
  }

 private:
  // One side of two parts.
  struct Joined {
    ARCWELD_INLINE Joined(const Softmax& a, const Softmax& b, float factor) {
      sums[0] = a.sum();
      sums[1] = b.sum();
      const bool is_beaten = b.max > a.max;
      whole.max = is_beaten ? b.max : a.max;
      shifts[0] = finite_log((a.max - whole.max) * factor);
      shifts[1] = finite_log((b.max - whole.max) * factor);
      const float scales[] = {fast_exp2(shifts[0]), fast_exp2(shifts[1])};
      const float masses[] = {sums[0] * scales[0], sums[1] * scales[1]};
      whole.rest = is_beaten || a.is_empty() ? b.rest + masses[0] : a.rest + masses[1];
      whole.moment =
          fmaf(shifts[0], masses[0], a.moment * scales[0]) + fmaf(shifts[1], masses[1], b.moment * scales[1]);
      const float reciprocal = whole.is_empty() ? 0 : fast_reciprocal(whole.sum());
      shares[0] = masses[0] * reciprocal;
      shares[1] = masses[1] * reciprocal;
    }

    Softmax whole;
    float sums[2];
    float shifts[2];
    float shares[2];  // Of the whole's probability.
  };

  // Both sides of one part, within the whole.
  struct Part {
    ARCWELD_INLINE Part(const Summary& part, const Joined& firsts, const Joined& seconds, int i)
        : share(firsts.shares[i]) {
      const float log2_ratio =
          (firsts.shifts[i] - seconds.shifts[i]) +
          log2_of_ratio(firsts.sums[i] * seconds.whole.sum(), seconds.sums[i] * firsts.whole.sum());
      const float within = weighed(share, part.divergence);
      const float between = divergence_term(share, seconds.shares[i], weighable(share, log2_ratio));
      divergence = within == kInfinity ? within : within + between;
      mean_log_ratio = fmaf(log2_ratio, kLn2, part.divergence);
    }

    float share;       // Of the first side.
    float divergence;  // What it adds to the whole's.
    float mean_log_ratio;
  };
};

// Which of a `Summary`'s fields are needed beside the divergence, whose bits are the same in each case.
enum class Detail : std::uint8_t { kNone, kBothMoments, kLeanAndFirstMoment };

// Calls `visit<kDetail>()`.
template <class Visit>
ARCWELD_INLINE void with_detail(Detail detail, const Visit& visit) {
  using enum Detail;
  if (detail == kNone) return visit.template operator()<kNone>();
  if (detail == kBothMoments) return visit.template operator()<kBothMoments>();
  visit.template operator()<kLeanAndFirstMoment>();
}

// The sums over a run of columns whose maxima are known, in a CPU's `kLanes` or a GPU thread's one.
template <Detail kDetail, int kLanes = 1>
class RunSums {
 public:
  // A column's logarithms, in bits below the maxima.
  ARCWELD_INLINE void add(float first, float second, int lane = 0) {
    const float weight = first_.add(first, lane);
    const float log2_ratio = weighable(weight, first - second);
    terms_[lane] += divergence_term(weight, second_.add(second, lane), log2_ratio);
    if constexpr (kHasLean) {
      ratios_[lane] += weight * log2_ratio;
      other_ratios_[lane] = fmaf(weight * log2_ratio, is_below_max(first), other_ratios_[lane]);
    }
  }

  // Replaces each sum that is in use by `join(sum, the other's)`.
  template <class Join>
  ARCWELD_INLINE void combine(const RunSums& other, const Join& join) {
    first_.combine(other.first_, join);
    second_.combine(other.second_, join);
    terms_[0] = join(terms_.total(), other.terms_.total());
    if constexpr (kHasLean) {
      ratios_[0] = join(ratios_.total(), other.ratios_.total());
      other_ratios_[0] = join(other_ratios_.total(), other.other_ratios_.total());
    }
  }

  [[nodiscard]] ARCWELD_INLINE Summary summary(float first_max, float second_max, int columns) const {
    Summary result{first_.softmax(first_max, columns), second_.softmax(second_max, columns)};
    if (result.first.is_empty()) return result;
    // The terms are of the exponentials as they are. That their two sums differ adds this much to them.
    const float reciprocal = fast_reciprocal(result.first.sum());
    const float surplus =
        divergence_term(1, result.second.sum() * reciprocal, log2_of_ratio(result.first.sum(), result.second.sum()));
    const float terms = terms_.total() * reciprocal;
    result.divergence = terms == kInfinity ? terms : at_least_zero(terms - surplus);
    if constexpr (kHasLean) {
      // This counts only where no token ties with the likeliest.
      const float at_max = ratios_.total() - other_ratios_.total();
      result.lean = fmaf(at_max, result.first.rest, -other_ratios_.total()) * reciprocal * kLn2;
    }
    return result;
  }

 private:
  using Sum = LaneSum<kLanes>;
  static constexpr bool kHasLean = kDetail == Detail::kLeanAndFirstMoment;

  template <bool kHasMoment>
  struct Side {
    // Returns the exponential.
    ARCWELD_INLINE float add(float log, int lane) {
      const float exponential = fast_exp2(log);
      count[lane] += is_below_max(log);
      sum[lane] = fmaf(exponential, is_below_max(log), sum[lane]);
      if constexpr (kHasMoment) moment[lane] = fmaf(exponential, finite_log(log), moment[lane]);
      return exponential;
    }

    template <class Join>
    ARCWELD_INLINE void combine(const Side& other, const Join& join) {
      static_assert(kLanes == 1);
      count[0] = join(count.total(), other.count.total());
      sum[0] = join(sum.total(), other.sum.total());
      if constexpr (kHasMoment) moment[0] = join(moment.total(), other.moment.total());
    }

    [[nodiscard]] ARCWELD_INLINE Softmax softmax(float max, int columns) const {
      return {max, sum.total() + (static_cast<float>(columns - 1) - count.total()), moment.total()};
    }

    Sum count;  // These two are of the columns below the maximum.
    Sum sum;
    Sum moment;
  };

  Side<kDetail != Detail::kNone> first_;
  Side<kDetail == Detail::kBothMoments> second_;
  Sum terms_;
  Sum ratios_;  // Weighed by the first side.
  Sum other_ratios_;
};

}  // namespace arcweld::head::distill
