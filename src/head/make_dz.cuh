// Backward's epilogue, when it recomputes the logits.
#pragma once

#include "head/bias_terms.cuh"
#include "head/columns.cuh"
#include "head/head_math.h"
#include "head/live_tokens.cuh"

namespace arcweld::head {

// Stores dz, times `LiveSummary::dz_scale`. It is 0 in the padding that follows the live rows.
struct MakeDz {
  static constexpr auto kOutput = gemm::Output::kTile;
  using Carry = gemm::NoCarry;

  Columns columns;
  bool is_plain;                        // Whether `Slopes::plain_dz` will do.
  softmax::ClassWeights class_weights;  // By column, if smoothing needs them.
  const TokenSlopes* rows;
  const LiveSummary* summary;
  Matrix<float> bias_terms;  // dz before rounding, summed over each warp's rows. May be null.

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& acc, Carry& /*carry*/) const {
    columns.make_scores(tile, acc);
    if (is_plain) {
      differentiate<true>(tile, acc);
    } else {
      differentiate<false>(tile, acc);
    }
    store_bias_terms(tile, acc, bias_terms, columns.count);
  }

 private:
  template <bool kPlain, class Accumulator>
  ARCWELD_DEVICE void differentiate(const Tile& tile, Accumulator& scores) const {
    const auto weight_at = [&](int col) { return !kPlain && class_weights.are_given ? class_weights[col] : 1.0F; };
    const ColumnValues<Accumulator> weights(tile, weight_at);
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      __syncwarp();  // Keeps the compiler to one row at a time. It has no registers to interleave them.
      const int row = tile.row + Accumulator::row(r);
      const TokenSlopes token = row < tile.row_end ? rows[row] : TokenSlopes{};
      const ScoreMap map = token.map(columns.map);
      const Slopes slopes = token.slopes.times(summary->dz_scale);
      const int target_step = token.target - (columns.first + tile.col + Accumulator::first_col());
      // A row's target is in one tile of hundreds.
      const bool has_target = Accumulator::has_step(target_step);
      const float target_dz = has_target ? slopes.for_class(weight_at(token.target - columns.first))
                                               .at_target(scores.pick(r, target_step), token.normalizer, map)
                                         : 0;
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) {
        float& score = scores.at(r, c);
        score = kPlain ? slopes.plain_dz(fast_exp2(token.normalizer.log2_probability(score, map)))
                       : slopes.for_class(weights[c]).at(score, token.normalizer, map);
      }
      if (has_target) scores.put(r, target_step, target_dz);
    }
  }
};

}  // namespace arcweld::head
