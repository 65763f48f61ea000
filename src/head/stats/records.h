// What one rank's columns say of each token. The ranks of a shard exchange these, and an unsharded call has one.
#pragma once

#include "arcweld/head/stats.h"
#include "core/topk_key.h"
#include "head/stats/team.h"
#include "softmax/math.h"

namespace arcweld::head {

// What `Summary` has no room for, of the same columns: all but the target's. The default is of no columns.
struct alignas(16) Tail {
  float max = kLowest;
  // The sum of e = exp_below(score, max), less the maximum's own 1. It is all of 1 - p for a nearly certain token, and
  // beside that 1 it would be rounded away.
  float rest = -1;
  float squares = 0;  // The sum of e^2.
  float unused = 0;

  ARCWELD_INLINE static Tail of(float score) { return score == -kInfinity ? Tail{} : Tail{score, 0, 1}; }

  ARCWELD_INLINE void merge(const Tail& other, const softmax::ScoreMap& map) {
    const bool is_beaten = other.max > max;
    const Tail winner = is_beaten ? other : *this;
    const Tail loser = is_beaten ? *this : other;
    const float scale = fast_exp2(softmax::finite_log(map.log2_below(loser.max, winner.max)));
    *this = {winner.max, fmaf(1 + loser.rest, scale, winner.rest), fmaf(loser.squares * scale, scale, winner.squares)};
  }
};

// One rank's are four planes, and the next rank's follow.
struct Records {
  static constexpr int kSummaryFloats = sizeof(softmax::Summary) / sizeof(float);
  static constexpr int kFixedFloats = kSummaryFloats + sizeof(Tail) / sizeof(float);
  static_assert(kFixedFloats == FullHeadState::kExtraShardFloats);

  float* data;
  int64_t tokens;
  int64_t floats;  // For each token and rank.
  int64_t top_k;
  int ranks = 1;

  [[nodiscard]] ARCWELD_INLINE Records of_rank(int rank) const {
    return {data + rank * tokens * floats, tokens, floats, top_k};
  }

  [[nodiscard]] ARCWELD_INLINE softmax::Summary* summaries() const { return plane<softmax::Summary>(0); }
  [[nodiscard]] ARCWELD_INLINE Tail* tails() const { return plane<Tail>(kSummaryFloats); }
  // The rank's likeliest tokens, in descending order. 0 fills up a row.
  [[nodiscard]] ARCWELD_INLINE topk::Key* top(int token) const {
    return plane<topk::Key>(kFixedFloats) + token * top_k;
  }
  // By slot. One that the rank has no row of the weight for is -inf.
  [[nodiscard]] ARCWELD_INLINE float* scores(int token) const {
    return plane<float>(kFixedFloats + 2 * top_k) + token * score_pitch();
  }

  // For a team.
  ARCWELD_INLINE void clear(int token) const {
    if (team::member() == 0) {
      summaries()[token] = {};
      tails()[token] = {};
    }
    team::for_each(static_cast<int>(top_k), [&](int index) { top(token)[index] = 0; });
    team::for_each(static_cast<int>(score_pitch()), [&](int slot) { scores(token)[slot] = -kInfinity; });
  }

 private:
  [[nodiscard]] ARCWELD_INLINE int64_t score_pitch() const { return floats - kFixedFloats - 2 * top_k; }

  template <class T>
  [[nodiscard]] ARCWELD_INLINE T* plane(int64_t floats_before) const {
    return data == nullptr ? nullptr : reinterpret_cast<T*>(data + floats_before * tokens);
  }
};

}  // namespace arcweld::head
