// A `Tail` for each row and chain of the dense product.
#pragma once

#include "head/columns.cuh"
#include "head/head_math.h"
#include "head/live_tokens.cuh"
#include "head/own_row.cuh"
#include "head/stats/records.h"

namespace arcweld::head {

struct ChainTails {
  Matrix<Tail> tails;
  bool needs_squares;

  // That of the thread's own row in a tile, from what `Summarize` has made of the scores.
  template <class Accumulator>
  ARCWELD_DEVICE Tail of_tile(Accumulator& logs, const Summary& own, bool is_live) const {
    const float rest = find_rest(logs, own.sum - 1, is_live);
    const auto add_square = [](float sum, float log, int /*c*/) { return sum + fast_exp2(2 * log); };
    return {own.max, rest, needs_squares ? reduce_rows(logs, 0.0F, std::plus{}, add_square) : 0};
  }

  // Merges each live row's chains into its record.
  void finish(const gpu::Stream& stream, const LiveTokens& live, const TokenSlopes* rows, const Records& records) const;

 private:
  // Where the maximum is nearly all of a tile's sum, which is rare, the row is summed again without it.
  template <class Accumulator>
  ARCWELD_DEVICE static float find_rest(Accumulator& logs, float in_sum, bool is_live) {
    constexpr float kLeastInSum = 0x1p-7F;
    const bool is_lost = is_live && in_sum >= 0 && in_sum < kLeastInSum;
    float rest = 0;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      if (!team::any(is_lost && own_row() == r)) continue;
      float part = 0;
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) part += fast_exp2(logs.at(r, c) < 0 ? logs.at(r, c) : -kInfinity);
      deliver(part, r, std::plus{}, rest);
    }
    return is_lost ? rest : in_sum;
  }
};

}  // namespace arcweld::head
