// The head's arithmetic for one token, shared by every back end: from its summary to its results, and from their
// gradients to its slopes.
#pragma once

#include "softmax/tokens.h"

namespace arcweld::head {

using softmax::Distribution;
using softmax::Normalizer;
using softmax::ScoreMap;
using softmax::Slopes;
using softmax::Summary;

// Each token's `Distribution`, from forward to backward. `linear_logp` has room for the normalizer alone.
struct SavedRows {
  float* data = nullptr;
  int floats = 0;

  ARCWELD_INLINE void store(int64_t token, const Distribution& row) const {
    float* out = data + token * floats;
    out[0] = row.normalizer.max;
    out[1] = row.normalizer.log2_sum;
    if (floats == 2) return;
    out[2] = row.entropy;
    out[3] = row.allowed;
  }

  [[nodiscard]] ARCWELD_INLINE Distribution load(int64_t token) const {
    const float* in = data + token * floats;
    return floats == 2 ? Distribution{{in[0], in[1]}} : Distribution{{in[0], in[1]}, in[2], in[3]};
  }
};

// One for each token. A result that nobody needs is null.
struct Results {
  float* logp = nullptr;
  float* lse = nullptr;
  float* entropy = nullptr;
  int64_t* argmax = nullptr;
  float* loss = nullptr;
  softmax::CrossEntropy objective{};
  SavedRows saved{};

  [[nodiscard]] ARCWELD_INLINE bool needs_moment() const { return entropy != nullptr; }
  [[nodiscard]] ARCWELD_INLINE bool needs_argmax() const { return argmax != nullptr; }
  [[nodiscard]] ARCWELD_INLINE bool needs_total() const { return objective.smoothing > 0; }

  ARCWELD_INLINE void write(int token, const softmax::Token& asked, const Summary& summary) const {
    const bool is_live = asked.target >= 0;
    const float blank = asked.target == softmax::Token::kBad ? kNaN : 0;
    const auto row = softmax::WholeRow::of(summary, asked.target, asked.map);
    const softmax::Stats& stats = row.stats;
    if (logp != nullptr) logp[token] = is_live ? stats.logp : blank;
    if (lse != nullptr) lse[token] = is_live ? stats.lse : blank;
    if (entropy != nullptr) entropy[token] = is_live ? stats.entropy : blank;
    if (loss != nullptr) loss[token] = is_live ? objective.loss(stats) : blank;
    if (argmax != nullptr) argmax[token] = is_live ? row.argmax : -1;
    if (saved.data != nullptr) saved.store(token, is_live ? row.distribution : Distribution{});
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
  softmax::CrossEntropy objective{};

  // A token that no gradient arrives for is skipped, whatever its hidden state holds.
  [[nodiscard]] ARCWELD_INLINE bool reaches(int token) const {
    return read(logp, token) != 0 || read(lse, token) != 0 || read(entropy, token) != 0 || read(loss, token) != 0;
  }

  [[nodiscard]] ARCWELD_INLINE TokenSlopes slopes(int token, int column, const ScoreMap& map) const {
    const Distribution row = saved.load(token);
    const float weight = loss_weight == nullptr ? 1 : *loss_weight;
    const softmax::Stats arriving = loss.data != nullptr
                                        ? objective.gradients(read(loss, token) * weight, row.lse(map))
                                        : softmax::Stats{read(logp, token), read(lse, token), read(entropy, token)};
    return {column, map.log2_factor, row.normalizer, Slopes::of(arriving, row).times(map.gradient_factor)};
  }

 private:
  ARCWELD_INLINE static float read(const Rows& gradients, int token) {
    return gradients.data == nullptr ? 0 : *gradients.row<float>(token);
  }
};

}  // namespace arcweld::head
