// The terms of dz by their rows of the weight, so that each of those can be summed in the order of the tokens.
//
// Atomics decide only where a column's terms lie, and their order until they are sorted.
#pragma once

#include "cuda/runtime.cuh"
#include "head/listed_dz.h"

namespace arcweld::head {

struct TermColumns {
  // A warp sorts a column of up to so many terms as it reads it. A longer one is crowded, and is sorted in place.
  static constexpr int kFewTerms = 32;

  struct Totals {
    unsigned long long terms;
    int crowded;
  };

  TermColumns(const ListedDz& listed, int column_count, Arena& arena)
      : columns(column_count),
        totals(arena.take<Totals>(1)),
        sizes(arena.take<int>(columns)),
        ends(arena.take<unsigned long long>(columns)),
        crowded(arena.take<int>(columns)),
        terms(arena.take<Term>(int64_t{listed.terms.rows} * listed.terms.cols)) {}

  void fill(const gpu::Stream& stream, const ListedDz& listed) const;

  // Each one's index is its token.
  [[nodiscard]] ARCWELD_INLINE Term* of(int column) const { return terms + ends[column] - sizes[column]; }

  int columns;
  Totals* totals;
  int* sizes;
  unsigned long long* ends;
  int* crowded;  // Those columns, in any order.
  Term* terms;
};

}  // namespace arcweld::head
