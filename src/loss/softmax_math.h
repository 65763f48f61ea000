// The arithmetic of the losses that need one softmax: token statistics, cross-entropy, z-loss and GRPO.
#pragma once

#include "loss/tile.h"
#include "softmax/class_weights.h"

namespace arcweld::loss {

// `ScoreMap::cap` in a third of the instructions. Its error is 2e-7 even near 0, and the map's factor multiplies that.
// Up to this factor, a log-prob stays within 2e-5, and a 16-bit gradient within its rounding.
inline constexpr float kLargestCoarseFactor = 80;
ARCWELD_INLINE float coarse_cap(float raw, const ScoreMap& map) {
  const float power = fast_exp2(2 * kLog2E * map.cap_slope * fabsf(raw));
  const float capped = copysignf(fmaf(-2.0F, fast_reciprocal(power + 1), 1.0F), raw);
  return raw == -kInfinity ? raw : capped;
}

// The same to within the same error, but -1 for a banned token, and with no reciprocal. That would share a pipe with
// the exponentials, and at three to a logit the pipe is slower than memory.
ARCWELD_INLINE float polynomial_cap(float raw, const ScoreMap& map) {
  // tanh = (1 - e) / (1 + e) = 1 - (e + v) * 2 / (2 + v), where v = e * (1 - e) is at most 1/4.
  const float e = fast_exp2(-2 * kLog2E * map.cap_slope * fabsf(raw));
  const float v = fmaf(-e, e, e);
  const float tail = fmaf(v, fmaf(v, 0.0467881672F, -0.121922359F), 0.249754727F);
  const float quotient = fmaf(v, fmaf(v, tail, -0.499993861F), 1.0F);
  return copysignf(fmaf(-(e + v), quotient, 1.0F), raw);
}

template <class Tile>
ARCWELD_INLINE bool is_coarse([[maybe_unused]] const Tile& tile, [[maybe_unused]] const ScoreMap& map) {
#ifdef __CUDA_ARCH__
  return Tile::kForm == Form::kCapped ||
         (map.is_capped() && tile.had_16_bits && map.log2_factor <= kLargestCoarseFactor);
#else
  return false;
#endif
}

template <class Tile>
ARCWELD_INLINE void make_scores(Tile& tile, const ScoreMap& map) {
  if (is_coarse(tile, map)) {
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i) tile.logits[i] = coarse_cap(tile.logits[i], map);
  } else if (map.is_capped()) {
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i) tile.logits[i] = map.cap(tile.logits[i]);
  }
}

// The parts of a summary that only some results need. `max` and `sum` have the same bits with or without them.
struct Extras {
  bool entropy = false;
  bool argmax = false;
  bool mean = false;
};

// How one row's columns are summed.
struct SoftmaxFold {
  using Summary = softmax::Summary;
  static constexpr bool kHasTeacher = false;

  ScoreMap map;
  Extras extras;
  int first_token;  // What column 0 is in the whole vocabulary.
  int target;       // As a column, which may be outside the row.

  template <Form kForm>
  ARCWELD_INLINE void narrow() {
    if (kForm != Form::kAny) extras = {};
    if (kForm == Form::kPlain) map.cap_slope = 0;
  }

  template <class Tile>
  ARCWELD_INLINE void add(Summary& summary, Tile& tile) const {
    make_scores(tile, map);
    if (tile.may_hold(target)) take_target(summary, tile);
    const float* scores = tile.logits;
    const int size = tile.size();
    const float max = tile_max(scores, size, summary.max);
    raise(summary, max);

    TileSum sum;
    if (extras.entropy) {
      TileSum moment;
      sum_over_tile(size, [&](int i, int lane) {
        const float exponent = map.log2_below(scores[i], max);
        const float power = fast_exp2(exponent);
        sum[lane] += power;
        moment[lane] = fmaf(power, softmax::finite_log(exponent), moment[lane]);
      });
      summary.moment += moment.total();
    } else {
      sum_over_tile(size, [&](int i, int lane) { sum[lane] += map.exp_below(scores[i], max); });
    }
    summary.sum += sum.total();

    if (extras.argmax && summary.argmax == softmax::kNoColumn) find_argmax(summary, tile);
    if (extras.mean) add_to_mean(summary, scores, size);
  }

  // Under class weights, the tiles then pass through this, from a `total` of 0. A pass of its own spares the other
  // losses its registers.
  template <class Tile>
  ARCWELD_INLINE void add_weighted(Summary& summary, Tile& tile, const softmax::ClassWeights& by_column) const {
    make_scores(tile, map);
    TileSum total;
    TileSum weight;
    sum_over_tile(tile.size(), [&](int i, int lane) {
      const bool counts = tile.logits[i] != -kInfinity && tile.column(i) != target;
      const float own = counts ? by_column[tile.column(i)] : 0;
      total[lane] += counts ? own * tile.logits[i] : 0;
      weight[lane] += own;
    });
    summary.total += total.total();
    summary.weight += weight.total();
  }

  ARCWELD_INLINE void merge(Summary& summary, const Summary& other) const { summary.merge(other, map); }

  // Leaves every lane of a warp with the merger of all their summaries.
  template <class Lanes>
  ARCWELD_INLINE void merge_lanes(Summary& summary, Lanes lanes) const {
    raise(summary, lanes.max(summary.max));
    summary.sum = lanes.sum(summary.sum);
    summary.target_score = lanes.max(summary.target_score);
    if (extras.entropy) summary.moment = lanes.sum(summary.moment);
    if (extras.argmax) summary.argmax = lanes.min(summary.argmax);
    if (extras.mean) {
      summary.total = lanes.sum(summary.total);
      summary.allowed = lanes.sum(summary.allowed);
      summary.weight = lanes.sum(summary.weight);
    }
  }

 private:
  // Restates a summary against a maximum that is no lower.
  ARCWELD_INLINE void raise(Summary& summary, float max) const {
    const float shift = softmax::finite_log(map.log2_below(summary.max, max));
    const float scale = fast_exp2(shift);
    summary.moment = fmaf(shift * scale, summary.sum, summary.moment * scale);
    summary.sum *= scale;
    summary.argmax = max > summary.max ? softmax::kNoColumn : summary.argmax;
    summary.max = max;
  }

  // Bans it by a subtraction, which leaves a NaN in the sum: the maxima that pass `target_score` on may drop one.
  template <class Tile>
  ARCWELD_INLINE void take_target(Summary& summary, Tile& tile) const {
    summary.target_score = pick(tile, target);
    put(tile, target, summary.target_score - kInfinity);
  }

  template <class Tile>
  ARCWELD_INLINE void find_argmax(Summary& summary, const Tile& tile) const {
    int lowest = softmax::kNoColumn;
    ARCWELD_OVER_TILE(reduction(min : lowest))
    for (int i = 0; i < tile.size(); ++i) {
      const int token = tile.logits[i] == summary.max ? first_token + tile.column(i) : softmax::kNoColumn;
      lowest = token < lowest ? token : lowest;
    }
    summary.argmax = lowest;
  }

  ARCWELD_INLINE static void add_to_mean(Summary& summary, const float* scores, int size) {
    float total = 0;
    int allowed = 0;
    ARCWELD_OVER_TILE(reduction(+ : total, allowed))
    for (int i = 0; i < size; ++i) {
      const bool is_allowed = scores[i] != -kInfinity;
      total += is_allowed ? scores[i] : 0.0F;
      allowed += is_allowed ? 1 : 0;
    }
    summary.total += total;
    summary.allowed += allowed;
  }
};

// All that it takes to turn a row's logits into their gradient. Forward saves one for each row.
struct alignas(16) SoftmaxGradient {
  static constexpr bool kHasTeacher = false;

  softmax::Slopes slopes{};  // With `map.gradient_factor`.
  Normalizer normalizer{};
  ScoreMap map{};
  float entropy = 0;
  int target = 0;
  int columns = 0;  // Those before any padding. 0 if the row has no gradient.

  template <Form kForm>
  ARCWELD_INLINE void narrow() {
    if (kForm == Form::kPlain) map.cap_slope = 0;
  }

  // `upstream` is for the loss, or else for the three statistics.
  ARCWELD_INLINE void weigh(float upstream) { slopes = slopes.times(upstream); }
  ARCWELD_INLINE void weigh(const softmax::Stats& upstream) {
    slopes = softmax::Slopes::of(upstream, {normalizer, entropy}).times(map.gradient_factor);
  }

  template <class Tile>
  ARCWELD_INLINE void replace_logits(Tile& tile) const {
    const bool skips_scores = is_coarse(tile, map) && is_plain<Tile::kForm>();
    if (!skips_scores) make_scores(tile, map);
    const bool has_target = tile.may_hold(target);
    float target_dz = 0;
    if (has_target) {
      const float picked = pick(tile, target);
      target_dz = slopes.at_target(skips_scores ? coarse_cap(picked, map) : picked, normalizer, map);
    }
    if (skips_scores) {
      ARCWELD_OVER_TILE()
      for (int i = 0; i < tile.size(); ++i) tile.logits[i] = coarse_dz(tile.logits[i]);
    } else {
      differentiate(tile);
    }
    if (has_target) put(tile, target, target_dz);
  }

  // For a 16-bit gradient with neither `on_log` nor `on_allowed`, in any column but the target's. Its score needn't
  // have forward's last bits. A banned token gets its 0 from the cap's derivative.
  [[nodiscard]] ARCWELD_INLINE float coarse_dz(float raw) const {
    const float score = polynomial_cap(raw, map);
    const float probability = fast_exp2(fmaf(score, map.log2_factor, normalizer.log2_probability(0, map)));
    return slopes.plain_dz(probability * fmaf(-score, score, 1.0F));
  }

 private:
  template <Form kForm>
  [[nodiscard]] ARCWELD_INLINE bool is_plain() const {
    return kForm != Form::kAny || (slopes.on_log == 0 && slopes.on_allowed == 0);
  }

  template <class Tile>
  ARCWELD_INLINE void differentiate(Tile& tile) const {
    float* values = tile.logits;
    const auto plain_dz = [&](float score) {
      return slopes.plain_dz(fast_exp2(normalizer.log2_probability(score, map)));
    };
    // The last two are short cuts, which give the bits that the first would.
    if (!is_plain<Tile::kForm>()) {
      ARCWELD_OVER_TILE()
      for (int i = 0; i < tile.size(); ++i) values[i] = slopes.at(values[i], normalizer, map);
    } else if (map.is_capped()) {
      ARCWELD_OVER_TILE()
      for (int i = 0; i < tile.size(); ++i) values[i] = plain_dz(values[i]) * ScoreMap::cap_derivative(values[i]);
    } else {
      ARCWELD_OVER_TILE()
      for (int i = 0; i < tile.size(); ++i) values[i] = plain_dz(values[i]);
    }
  }
};

// The gradient of a cross-entropy whose label smoothing follows class weights.
struct WeightedGradient : SoftmaxGradient {
  softmax::ClassWeights by_column;

  [[nodiscard]] ARCWELD_INLINE bool is_needed() const { return by_column.are_given && slopes.on_allowed != 0; }

  template <class Tile>
  ARCWELD_INLINE void replace_logits(Tile& tile) const {
    make_scores(tile, map);
    const bool has_target = tile.may_hold(target);
    const float target_dz =
        has_target ? slopes.for_class(by_column[target]).at_target(pick(tile, target), normalizer, map) : 0;
    ARCWELD_OVER_TILE()
    for (int i = 0; i < tile.size(); ++i)
      tile.logits[i] = slopes.for_class(by_column[tile.column(i)]).at(tile.logits[i], normalizer, map);
    if (has_target) put(tile, target, target_dz);
  }
};

}  // namespace arcweld::loss
