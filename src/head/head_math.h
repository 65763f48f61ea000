// The head's arithmetic for one token, shared by every back end: from its summary to its results, and from their
// gradients to its slopes.
#pragma once

#include "softmax/class_weights.h"
#include "softmax/tokens.h"

namespace arcweld::head {

using softmax::Distribution;
using softmax::Normalizer;
using softmax::ScoreMap;
using softmax::Slopes;
using softmax::Summary;

// What backward needs to know of a token.
struct SavedRow {
  Normalizer normalizer{};
  float allowed = 0;
  float mean = 0;  // The entropy or, in a loss, the allowed tokens' mean class weight.

  [[nodiscard]] ARCWELD_INLINE Distribution distribution() const { return {normalizer, mean, allowed}; }
};

// `linear_logp` has room for each row's normalizer alone.
struct SavedRows {
  float* data = nullptr;
  int floats = 0;

  ARCWELD_INLINE void store(int64_t token, const SavedRow& row) const {
    float* out = data + token * floats;
    out[0] = row.normalizer.max;
    out[1] = row.normalizer.log2_sum;
    if (floats == 2) return;
    out[2] = row.allowed;
    out[3] = row.mean;
  }

  [[nodiscard]] ARCWELD_INLINE SavedRow load(int64_t token) const {
    const float* in = data + token * floats;
    return floats == 2 ? SavedRow{{in[0], in[1]}} : SavedRow{{in[0], in[1]}, in[2], in[3]};
  }
};

struct CrossEntropy {
  softmax::CrossEntropy terms{};
  softmax::ClassWeights class_weights{};

  [[nodiscard]] ARCWELD_INLINE bool is_smoothed() const { return terms.smoothing > 0; }
  // Whether each column needs its class's weight, and not only each target.
  [[nodiscard]] ARCWELD_INLINE bool weighs_columns() const { return is_smoothed() && class_weights.are_given; }

  [[nodiscard]] ARCWELD_INLINE float loss(const softmax::Token& asked, const Summary& others,
                                          const softmax::WholeRow& row) const {
    if (!class_weights.are_given) return terms.loss(row.stats);
    return softmax::WeightedCrossEntropy::of(terms, class_weights[asked.target], others, row, asked.map).loss;
  }

  [[nodiscard]] ARCWELD_INLINE float mean_weight(int target, const Summary& others, const Distribution& row) const {
    if (!weighs_columns() || row.allowed == 0) return 1;
    return (others.weight + (others.target_score == -kInfinity ? 0 : class_weights[target])) / row.allowed;
  }

  [[nodiscard]] ARCWELD_INLINE Slopes slopes(float upstream, const softmax::Token& asked, const SavedRow& saved) const {
    const Distribution row{saved.normalizer, 0, saved.allowed};
    const float target_weight = class_weights.are_given ? class_weights[asked.target] : 1.0F;
    softmax::Stats arriving = terms.gradients(upstream * target_weight, row.lse(asked.map));
    // Smoothing takes each column's own weight in place of the target's.
    arriving.mean_logp = upstream * -terms.smoothing;
    Slopes slopes = Slopes::of(arriving, row);
    slopes.on_probability = fmaf(-arriving.mean_logp, saved.mean, arriving.lse);
    return slopes;
  }
};

// One for each token. A result that nobody needs is null.
struct Results {
  float* logp = nullptr;
  float* lse = nullptr;
  float* entropy = nullptr;
  int64_t* argmax = nullptr;
  float* loss = nullptr;
  CrossEntropy objective{};
  SavedRows saved{};
  float* mean_logit = nullptr;
  int vocab = 0;  // What that is the mean of.

  [[nodiscard]] ARCWELD_INLINE bool needs_moment() const { return entropy != nullptr; }
  [[nodiscard]] ARCWELD_INLINE bool needs_argmax() const { return argmax != nullptr; }
  [[nodiscard]] ARCWELD_INLINE bool needs_total() const { return objective.is_smoothed() || mean_logit != nullptr; }

  ARCWELD_INLINE void write(int token, const softmax::Token& asked, const Summary& summary) const {
    const bool is_live = asked.target >= 0;
    const float blank = asked.target == softmax::Token::kBad ? kNaN : 0;
    const auto row = softmax::WholeRow::of(summary, asked.target, asked.map);
    const softmax::Stats& stats = row.stats;
    if (logp != nullptr) logp[token] = is_live ? stats.logp : blank;
    if (lse != nullptr) lse[token] = is_live ? stats.lse : blank;
    if (entropy != nullptr) entropy[token] = is_live ? stats.entropy : blank;
    if (loss != nullptr) loss[token] = is_live ? objective.loss(asked, summary, row) : blank;
    if (argmax != nullptr) argmax[token] = is_live ? row.argmax : -1;
    if (mean_logit != nullptr) mean_logit[token] = is_live ? mean_of(summary, asked.map) : blank;
    if (saved.data == nullptr) return;
    const Distribution& whole = row.distribution;
    const float mean = loss != nullptr ? objective.mean_weight(asked.target, summary, whole) : whole.entropy;
    saved.store(token, is_live ? SavedRow{whole.normalizer, whole.allowed, mean} : SavedRow{});
  }

 private:
  // One banned token makes it -inf.
  [[nodiscard]] ARCWELD_INLINE float mean_of(const Summary& others, const ScoreMap& map) const {
    const float total = others.total + (others.allowed + 1 == vocab ? others.target_score : -kInfinity);
    return total / static_cast<float>(vocab) * map.log2_factor * kLn2;
  }
};

// All that is needed to turn one token's scores into their gradient. The default gives zeros.
struct alignas(16) TokenSlopes {
  int target = -1;  // As a row of the weight.
  float log2_factor = 1;
  Normalizer normalizer{0, kInfinity};
  Slopes slopes{};  // Of the raw logits: `gradient_factor` is in them.

  [[nodiscard]] ARCWELD_INLINE ScoreMap map(const ScoreMap& shared) const { return {shared.cap_slope, log2_factor}; }
};

// The gradients that arrive, in fp32, for the statistics or else for the loss. Those left out have null data.
struct Upstream {
  SavedRows saved{};
  Rows logp{};
  Rows lse{};
  Rows entropy{};
  Rows loss{};
  const float* loss_weight = nullptr;  // What the reduction multiplies each token's loss by. Null for 1.
  CrossEntropy objective{};

  // A token that no gradient arrives for is skipped, whatever its hidden state holds.
  [[nodiscard]] ARCWELD_INLINE bool reaches(int token) const {
    return read(logp, token) != 0 || read(lse, token) != 0 || read(entropy, token) != 0 || read(loss, token) != 0;
  }

  [[nodiscard]] ARCWELD_INLINE TokenSlopes slopes(int token, const softmax::Token& asked, int column) const {
    const SavedRow row = saved.load(token);
    const float weight = loss_weight == nullptr ? 1 : *loss_weight;
    const Slopes slopes = loss.data != nullptr ? objective.slopes(read(loss, token) * weight, asked, row)
                                               : Slopes::of({read(logp, token), read(lse, token), read(entropy, token)},
                                                            row.distribution());
    return {column, asked.map.log2_factor, row.normalizer, slopes.times(asked.map.gradient_factor)};
  }

 private:
  ARCWELD_INLINE static float read(const Rows& gradients, int token) {
    return gradients.data == nullptr ? 0 : *gradients.row<float>(token);
  }
};

}  // namespace arcweld::head
