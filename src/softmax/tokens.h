// What a back end is told of the rows: their targets and temperatures, and which part of them it holds.
#pragma once

#include <string_view>

#include "core/rows.h"
#include "softmax/math.h"

namespace arcweld::softmax {

// Local column i is token `first + i` of a vocabulary of `vocab`. Columns from `count` on are padding, and banned.
struct Span {
  int first;
  int count;
  int vocab;
};

// The two calls of a sharded forward. With no tokens the pointers may be null, so ask the flags.
struct Exchange {
  bool only_summarizes = false;
  Summary* own = nullptr;             // [tokens]
  const Summary* gathered = nullptr;  // [ranks, tokens]
  int ranks = 0;

  [[nodiscard]] ARCWELD_INLINE bool only_merges() const { return ranks > 0; }
};

struct Token {
  // In place of a target.
  static constexpr int kIgnored = -1;
  static constexpr int kBad = -2;  // Its target is out of range, or its temperature isn't a usable positive number.

  int target;
  ScoreMap map;
};

struct Tokens {
  Rows target;
  Rows temperature;  // fp32. Its data is null if the tokens have none of their own.
  int64_t ignore_index;
  int vocab;
  ScoreMap map;

  [[nodiscard]] ARCWELD_INLINE Token operator[](int64_t index) const {
    const int64_t id = target.integer(index);
    const ScoreMap own = temperature.data == nullptr ? map : map.at_temperature(*temperature.row<float>(index));
    if (id == ignore_index) return {Token::kIgnored, map};
    if (id < 0 || id >= vocab || !own.is_usable()) return {Token::kBad, map};
    return {static_cast<int>(id), own};
  }

  // Throws IndexError for the first bad target, or ValueError for a bad temperature. Both are in host memory.
  void check_values(std::string_view op) const;
};

}  // namespace arcweld::softmax
