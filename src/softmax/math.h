// The arithmetic of a softmax over a vocabulary, shared by the head and the losses on every back end.
//
// Kernels work on scores. A score is a logit before its last, positive factor: z = factor * score. The factor is
// applied after the row's maximum has been subtracted, so large logits lose nothing to it. A score of -inf bans a
// token.
//
// A row's target is kept apart from its other tokens, in both passes. Beside a likely target's term of 1 theirs would
// be rounded away, and with them 1 - p, which is all that there is to the log-prob and its gradient.
//
// Sums that forward results depend on use explicit FMAs. That leaves the compiler no choice of rounding, which could
// differ from one row or kernel to the next.
#pragma once

#include <cmath>

#include "core/fast_math.h"

namespace arcweld::softmax {

struct ScoreMap {
  float cap_slope = 0;        // Under a soft cap, score = tanh(cap_slope * raw). 0 without one: score = raw.
  float log2_factor = 0;      // factor * log2(e).
  float gradient_factor = 0;  // dz / d raw, where the cap is linear.

  [[nodiscard]] ARCWELD_INLINE bool is_capped() const { return cap_slope != 0; }

  // With z divided by a token's own temperature.
  [[nodiscard]] ARCWELD_INLINE ScoreMap at_temperature(float temperature) const {
    return {cap_slope, log2_factor / temperature, gradient_factor / temperature};
  }

  // Whether fp32 has room for the factor's reciprocal and its products. Not after a temperature of 0, less, or NaN.
  [[nodiscard]] ARCWELD_INLINE bool is_usable() const { return log2_factor >= 1e-30F && log2_factor <= 2e30F; }

  // A banned token stays banned.
  [[nodiscard]] ARCWELD_INLINE float cap(float raw) const {
    const float capped = fast_tanh(cap_slope * raw);
    return raw == -kInfinity ? raw : capped;
  }

  // d score / d raw under a cap, less the factors in `gradient_factor`. 0 for a banned token.
  ARCWELD_INLINE static float cap_derivative(float score) {
    const float derivative = 1 - score * score;
    return derivative > 0 ? derivative : 0.0F;
  }
  [[nodiscard]] ARCWELD_INLINE float derivative(float score) const {
    return is_capped() ? cap_derivative(score) : 1.0F;
  }

  // log2 of exp(z(score) - z(max)), and that exponential.
  [[nodiscard]] ARCWELD_INLINE float log2_below(float score, float max) const { return (score - max) * log2_factor; }
  [[nodiscard]] ARCWELD_INLINE float exp_below(float score, float max) const {
    return fast_exp2(log2_below(score, max));
  }
};

// A logarithm that can be multiplied by its own exponential: 0 * log 0 is 0.
ARCWELD_INLINE float finite_log(float logarithm) {
#ifdef __CUDA_ARCH__
  return fmaxf(logarithm, kLowest);
#else
  return logarithm > kLowest ? logarithm : kLowest;
#endif
}

inline constexpr int kNoColumn = std::numeric_limits<int>::max();

// What some of a row's columns add to its statistics: a thread's, a tile's, or a rank's. The default is of no columns.
// To all the fields but `target_score`, the target is a banned token. A kernel may leave alone those that no result
// needs.
struct alignas(16) Summary {
  float max = kLowest;  // Finite, so that a run of banned tokens never computes inf - inf.
  float sum = 0;        // Of e = exp_below(score, max).
  float moment = 0;     // Of e * log2(e), for the entropy.
  int argmax = kNoColumn;
  float total = 0;  // Of the scores that aren't banned, for label smoothing.
  int allowed = 0;  // How many those are.
  float target_score = -kInfinity;
  float weight = 0;  // With class weights, the sum of the allowed tokens'. Then they also weigh the terms of `total`.

  ARCWELD_INLINE void merge(const Summary& other, const ScoreMap& map) {
    const bool is_beaten = other.max > max || (other.max == max && other.argmax < argmax);
    const float raised = is_beaten ? other.max : max;
    const float own_shift = finite_log(map.log2_below(max, raised));
    const float other_shift = finite_log(map.log2_below(other.max, raised));
    const float own_scale = fast_exp2(own_shift);
    const float other_scale = fast_exp2(other_shift);
    const float own_moment = fmaf(own_shift * own_scale, sum, moment * own_scale);
    moment = fmaf(other_shift * other_scale, other.sum, fmaf(other.moment, other_scale, own_moment));
    sum = fmaf(other.sum, other_scale, sum * own_scale);
    max = raised;
    argmax = is_beaten ? other.argmax : argmax;
    total += other.total;
    allowed += other.allowed;
    weight += other.weight;
    target_score = other.target_score == -kInfinity ? target_score : other.target_score;
  }
};

// log2 of a `sum` of exponentials below their maximum, where `rest` is that sum without one of them. If that one is
// most of the sum, it is the maximum's, and exactly 1. Then `rest` tells what the sum has lost to rounding.
ARCWELD_INLINE float log2_of_sum(float sum, float rest) {
  return fmaf(rest < 0.5F ? rest - (sum - 1) : 0.0F, kLog2E, log2f(sum));
}

// A whole row's denominator. It stays in two parts: their sum would round the second away when logits are large.
struct alignas(8) Normalizer {
  float max = 0;
  float log2_sum = 0;

  [[nodiscard]] ARCWELD_INLINE float log2_probability(float score, const ScoreMap& map) const {
    return fmaf(score - max, map.log2_factor, -log2_sum);
  }
  [[nodiscard]] ARCWELD_INLINE float log_probability(float score, const ScoreMap& map) const {
    return log2_probability(score, map) * kLn2;
  }
};

// A row's statistics, or the gradients that arrive for them.
struct Stats {
  float logp = 0;
  float lse = 0;
  float entropy = 0;
  float mean_logp = 0;  // Over the tokens that aren't banned.
};

// What backward needs to know of a whole row.
struct alignas(8) Distribution {
  Normalizer normalizer;
  float entropy = 0;
  float allowed = 0;

  [[nodiscard]] ARCWELD_INLINE float lse(const ScoreMap& map) const {
    return normalizer.max == kLowest && normalizer.log2_sum == 0
               ? -kInfinity
               : fmaf(normalizer.max, map.log2_factor, normalizer.log2_sum) * kLn2;
  }
};

// All that forward learns of a row, from the summary of all its columns.
struct WholeRow {
  Distribution distribution;
  Stats stats;
  int argmax;
  bool is_banned;  // Whether every token is. Then every probability is to be 0, and all of them tie.

  // `target` is a token of the whole vocabulary. A whole cluster may wait for this, so it is shorter than a `merge`.
  ARCWELD_INLINE static WholeRow of(const Summary& others, int target, const ScoreMap& map) {
    const float score = others.target_score;
    const bool is_likeliest = score > others.max || (score == others.max && target < others.argmax);
    const float max = is_likeliest ? score : others.max;
    const float shift = finite_log(map.log2_below(others.max, max));
    const float scale = fast_exp2(shift);
    const float own = map.exp_below(score, max);
    const float rest = others.sum * scale;
    const float sum = fmaf(others.sum, scale, own);
    const float moment = fmaf(own, finite_log(map.log2_below(score, max)), fmaf(shift, rest, others.moment * scale));
    const bool is_allowed = score != -kInfinity;
    const float total = others.total + (is_allowed ? score : 0.0F);

    Distribution row{.normalizer = {.max = max}};
    if (sum != 0) {
      const float log2_sum = log2_of_sum(sum, rest);
      row = {
          {max, log2_sum}, (log2_sum - moment / sum) * kLn2, static_cast<float>(others.allowed + (is_allowed ? 1 : 0))};
    }
    const float mean = others.allowed > 0 ? total / row.allowed : score;
    const int argmax = is_likeliest ? target : others.argmax;
    return {.distribution = row,
            .stats = {.logp = row.normalizer.log_probability(score, map),
                      .lse = row.lse(map),
                      .entropy = row.entropy,
                      .mean_logp = row.normalizer.log_probability(mean, map)},
            .argmax = argmax == kNoColumn ? 0 : argmax,
            .is_banned = sum == 0};
  }
};

// PyTorch's cross-entropy, plus z_loss * lse^2. A term whose weight is 0 is left out, even if it is infinite.
struct CrossEntropy {
  float smoothing = 0;
  float z_loss = 0;

  [[nodiscard]] ARCWELD_INLINE float loss(const Stats& row) const {
    const float of_target = smoothing < 1 ? (smoothing - 1) * row.logp : 0;
    const float smoothed = smoothing > 0 ? fmaf(-smoothing, row.mean_logp, of_target) : of_target;
    return z_loss > 0 ? fmaf(z_loss * row.lse, row.lse, smoothed) : smoothed;
  }

  [[nodiscard]] ARCWELD_INLINE Stats gradients(float upstream, float lse) const {
    return {.logp = upstream * (smoothing - 1),
            .lse = z_loss > 0 && lse != -kInfinity ? upstream * 2 * z_loss * lse : 0,
            .mean_logp = upstream * -smoothing};
  }
};

// Any mix of the statistics has a gradient of one form. For a column of probability p,
//   dz = on_target * ([is the target] - p) + p * (on_probability + on_log * log2(p)) + on_allowed * [isn't banned].
struct alignas(16) Slopes {
  float on_target = 0;
  float on_probability = 0;
  float on_log = 0;
  float on_allowed = 0;

  ARCWELD_INLINE static Slopes of(const Stats& upstream, const Distribution& row) {
    return {.on_target = upstream.logp,
            .on_probability = upstream.lse - upstream.mean_logp - upstream.entropy * row.entropy,
            .on_log = -kLn2 * upstream.entropy,
            .on_allowed = row.allowed > 0 ? upstream.mean_logp / row.allowed : 0};
  }

  [[nodiscard]] ARCWELD_INLINE Slopes times(float factor) const {
    return {on_target * factor, on_probability * factor, on_log * factor, on_allowed * factor};
  }

  // For a column whose class has this weight.
  [[nodiscard]] ARCWELD_INLINE Slopes for_class(float weight) const {
    return {on_target, on_probability, on_log, on_allowed * weight};
  }

  // What multiplies p in every column but the target's. The next three functions are for those columns.
  [[nodiscard]] ARCWELD_INLINE float on_others() const { return on_probability - on_target; }

  // dz for a row with no cap, and with neither `on_log` nor `on_allowed`.
  [[nodiscard]] ARCWELD_INLINE float plain_dz(float probability) const { return fmaf(probability, on_others(), 0.0F); }

  // dz for any row, before the cap's derivative.
  [[nodiscard]] ARCWELD_INLINE float dz(float probability, float log2_probability, bool is_allowed) const {
    return fmaf(probability, on_others(), by_log_and_mean(probability, log2_probability, is_allowed));
  }

  // d / d raw for any row, less `gradient_factor`.
  [[nodiscard]] ARCWELD_INLINE float at(float score, const Normalizer& normalizer, const ScoreMap& map) const {
    const float log2_probability = normalizer.log2_probability(score, map);
    return dz(fast_exp2(log2_probability), log2_probability, score != -kInfinity) * map.derivative(score);
  }

  // The same for the target. Above a probability of 0.7 its score is the row's maximum, even if one that has been
  // computed again is off in its last bits.
  [[nodiscard]] ARCWELD_INLINE float at_target(float score, const Normalizer& normalizer, const ScoreMap& map) const {
    const float from_score = normalizer.log2_probability(score, map);
    const float log2_probability = from_score > -0.5F ? -normalizer.log2_sum : from_score;
    const float probability = fast_exp2(log2_probability);
    const float shared =
        fmaf(probability, on_probability, by_log_and_mean(probability, log2_probability, score != -kInfinity));
    return fmaf(-expm1f(log2_probability * kLn2), on_target, shared) * map.derivative(score);
  }

 private:
  [[nodiscard]] ARCWELD_INLINE float by_log_and_mean(float probability, float log2_probability, bool is_allowed) const {
    return fmaf(probability * finite_log(log2_probability), on_log, is_allowed ? on_allowed : 0.0F);
  }
};

// A weight of 0 removes its term, even an infinite or undefined one.
ARCWELD_INLINE float weighed(float weight, float term) { return weight == 0 ? 0.0F : weight * term; }

// A row's cross-entropy under class weights.
struct WeightedCrossEntropy {
  float loss;
  Slopes slopes;  // Each column is to take them `for_class`.

  // `others` needs its `total`, `allowed` and `weight` only under label smoothing.
  ARCWELD_INLINE static WeightedCrossEntropy of(const CrossEntropy& terms, float target_weight, const Summary& others,
                                                const WholeRow& row, const ScoreMap& map) {
    const auto [max, log2_sum] = row.distribution.normalizer;
    const float spread = row.distribution.allowed > 0 ? terms.smoothing / row.distribution.allowed : 0;
    const float own_weight = others.target_score == -kInfinity ? 0 : target_weight;
    const float others_log2 = fmaf(fmaf(-others.weight, max, others.total), map.log2_factor, -others.weight * log2_sum);
    const float smoothed = weighed(spread, fmaf(others_log2, kLn2, weighed(own_weight, row.stats.logp)));

    Stats unsmoothed = row.stats;
    unsmoothed.mean_logp = 0;
    const Stats upstream = terms.gradients(target_weight, row.stats.lse);
    return {weighed(target_weight, terms.loss(unsmoothed)) - smoothed,
            {.on_target = upstream.logp,
             .on_probability = fmaf(spread, others.weight + own_weight, upstream.lse),
             .on_allowed = -spread}};
  }
};

}  // namespace arcweld::softmax
