// The gradient of the logits at the tokens that each row lists. It is worked out in fp32 from forward's scores, and
// then either written over a dense dz or, for a support alone, is all of dz.
#pragma once

#include "core/matrix.h"
#include "head/head_math.h"

namespace arcweld::head {

// An entry of dz, in a row's list or in a column's.
struct alignas(8) Term {
  float dz;
  int index;

  ARCWELD_INLINE bool operator<(const Term& other) const { return index < other.index; }
};

struct ListedDz {
  struct Row {
    TokenSlopes slopes{};  // For the columns that have no term.
    float dz_bound = 0;
    int terms = 0;
    bool is_reached = false;
  };

  static ListedDz take(Arena& arena, int tokens, int slots, bool has_excess) {
    return {arena.take<Row>(tokens), Matrix<Term>::take(arena, tokens, slots),
            has_excess ? Matrix<float>::take(arena, tokens, slots) : Matrix<float>{}};
  }

  [[nodiscard]] ARCWELD_INLINE bool is_given() const { return rows != nullptr; }

  Row* rows = nullptr;   // By token.
  Matrix<Term> terms;    // By token, in order of their rows of the weight, which are distinct.
  Matrix<float> excess;  // What each term is above the dense dz that it replaces. Null unless the bias's sums need it.
};

}  // namespace arcweld::head
