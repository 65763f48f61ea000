// How `policy_loss` groups its tokens at the sequence level.
#pragma once

#include "core/rows.h"

namespace arcweld::policy {

// What the unmasked tokens of one sequence share. The default is for a token that has no sequence.
struct Sequence {
  float log_ratio = kNaN;  // Their mean.
  float slope = 0;         // In backward: what reaches each one's log-prob through that mean.
};

struct Sequences {
  static constexpr int64_t kNone = -1;

  struct Bounds {
    int64_t first = 0;
    int64_t end = 0;
  };

  bool are_used = false;  // False at the token level.
  int64_t count = 0;
  int64_t tokens = 0;
  int64_t length = 1;  // Each one's, or about their mean if they are packed.
  Rows offsets{};      // If they are packed, `count + 1` of them.
  Sequence* each = nullptr;

  [[nodiscard]] ARCWELD_INLINE bool are_packed() const { return offsets.count > 0; }

  // Bad offsets leave a sequence empty.
  [[nodiscard]] ARCWELD_INLINE Bounds bounds(int64_t sequence) const {
    if (!are_packed()) return {sequence * length, (sequence + 1) * length};
    const Bounds given{offsets.integer(sequence), offsets.integer(sequence + 1)};
    return given.first >= 0 && given.first <= given.end && given.end <= tokens ? given : Bounds{};
  }

  // The sequence that holds a token, or kNone.
  [[nodiscard]] ARCWELD_INLINE int64_t find(int64_t token) const {
    if (!are_packed()) return token / length;
    if (count == 0) return kNone;
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (offsets.integer(middle) <= token ? low : high) = middle;
    }
    const Bounds found = bounds(low);
    return token >= found.first && token < found.end ? low : kNone;
  }

  [[nodiscard]] ARCWELD_INLINE Sequence at(int64_t sequence) const {
    return sequence == kNone ? Sequence{} : each[sequence];
  }
  [[nodiscard]] ARCWELD_INLINE Sequence of_token(int64_t token) const { return at(find(token)); }
};

}  // namespace arcweld::policy
