// Backward's epilogue, when it recomputes the logits.
#pragma once

#include "cuda/reduce.cuh"
#include "head/columns.cuh"
#include "head/live_tokens.cuh"

namespace arcweld::head {

// Stores dz, times `LiveSummary::dz_scale`. It is 0 in the padding that follows the live rows.
struct MakeDz {
  static constexpr bool kStoresTile = true;
  using Carry = gemm::NoCarry;

  Columns columns;
  bool is_plain;  // Whether `Slopes::plain_dz` will do.
  const TokenSlopes* rows;
  const LiveSummary* summary;
  Matrix<float> bias_terms;  // dz before rounding, summed over each warp's rows. May be null.

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& tile, Fragment& sums, Carry& /*carry*/) const {
    columns.make_scores(tile, sums);
    if (is_plain) {
      differentiate<true>(tile, sums);
    } else {
      differentiate<false>(tile, sums);
    }
    if (bias_terms.data != nullptr && tile.row < tile.row_end) sum_over_warp(tile, sums);
  }

 private:
  // Eight lanes hold terms of the same eight columns. In each exchange a lane gives away half of the columns that it
  // has left, so that it ends with the whole sum of one.
  template <class Fragment>
  ARCWELD_DEVICE void sum_over_warp(const Tile& tile, Fragment& dz) const {
    constexpr int kPeers = gpu::kWarpSize / Fragment::kLanesPerRow;
    static_assert(Fragment::kOwnRows * kPeers == LiveTokens::kRowsPerBiasTerm);
    const int peer = gpu::lane_index() / Fragment::kLanesPerRow;
    const int own_col = tile.col + Fragment::col(peer);
    float* out = bias_terms.at(LiveTokens::bias_term_rows(tile.row) + gpu::warp_index_in_group()) + own_col;
    const bool has_second_strip = tile.row + Fragment::kStripRows < tile.row_end;
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; c += kPeers) {
      float sums[kPeers];
#pragma unroll
      for (int i = 0; i < kPeers; ++i)
        sums[i] = (dz.at(0, c + i) + dz.at(1, c + i)) + (has_second_strip ? dz.at(2, c + i) + dz.at(3, c + i) : 0);
#pragma unroll
      for (int half = kPeers / 2; half > 0; half /= 2) {
        const bool keeps_upper = (peer & half) != 0;
#pragma unroll
        for (int i = 0; i < half; ++i) {
          const float kept = keeps_upper ? sums[half + i] : sums[i];
          const float given = keeps_upper ? sums[i] : sums[half + i];
          sums[i] = kept + gpu::Peer{half * Fragment::kLanesPerRow}(given);
        }
      }
      if (own_col + Fragment::col_step(c) < columns.count) out[Fragment::col_step(c)] = sums[0];
    }
  }

  template <bool kPlain, class Fragment>
  ARCWELD_DEVICE void differentiate(const Tile& tile, Fragment& scores) const {
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      __syncwarp();  // Keeps the compiler to one row at a time. It has no registers to interleave them.
      const int row = tile.row + Fragment::row(r);
      const TokenSlopes token = row < tile.row_end ? rows[row] : TokenSlopes{};
      const ScoreMap map = token.map(columns.map);
      const Slopes slopes = token.slopes.times(summary->dz_scale);
      const int target_step = token.target - (columns.first + tile.col + Fragment::first_col());
      // A row's target is in one tile of hundreds.
      const bool has_target = Fragment::has_step(target_step);
      const float target_dz = has_target ? slopes.at_target(scores.pick(r, target_step), token.normalizer, map) : 0;
#pragma unroll
      for (int c = 0; c < Fragment::kOwnCols; ++c) {
        float& score = scores.at(r, c);
        score = kPlain ? slopes.plain_dz(fast_exp2(token.normalizer.log2_probability(score, map)))
                       : slopes.at(score, token.normalizer, map);
      }
      if (has_target) scores.put(r, target_step, target_dz);
    }
  }
};

}  // namespace arcweld::head
