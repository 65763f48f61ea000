// The first step of the bias's gradient, in an epilogue: dz before rounding, summed over each warp's rows.
#pragma once

#include "cuda/reduce.cuh"
#include "gemm/tile/tile.cuh"
#include "head/live_tokens.cuh"

namespace arcweld::head {

// Eight lanes hold terms of the same eight columns. In each exchange a lane gives away half of the columns that it
// has left, so that it ends with the whole sum of one, in `sums[0]`.
template <int kStride, int kPeers>
ARCWELD_DEVICE void exchange_halves(float (&sums)[kPeers], int peer) {
#pragma unroll
  for (int half = kPeers / 2; half > 0; half /= 2) {
    const bool keeps_upper = (peer & half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = keeps_upper ? sums[half + i] : sums[i];
      const float given = keeps_upper ? sums[i] : sums[half + i];
      sums[i] = kept + gpu::Peer{half * kStride}(given);
    }
  }
}

// If an accumulator is one strip, `terms` start as zeros, and two warps add to each. Their order can't change its bits.
template <class Accumulator>
ARCWELD_DEVICE void store_bias_terms(const gemm::Tile& tile, Accumulator& dz, const Matrix<float>& terms, int cols) {
  if (terms.data == nullptr || tile.row >= tile.row_end) return;
  constexpr int kPeers = gpu::kWarpSize / Accumulator::kLanesPerRow;
  static_assert(Accumulator::kStrips <= 2 && 4 * kPeers == LiveTokens::kRowsPerBiasTerm);
  const int peer = gpu::lane_index() / Accumulator::kLanesPerRow;
  const int own_col = tile.col + Accumulator::col(peer);
  const int first_term = LiveTokens::bias_term_rows(tile.row - tile.row % LiveTokens::kRowGranule);
  float* out = terms.at(first_term + gpu::warp_index_in_group()) + own_col;
#pragma unroll
  for (int c = 0; c < Accumulator::kOwnCols; c += kPeers) {
    float sums[kPeers];
#pragma unroll
    for (int i = 0; i < kPeers; ++i) {
      sums[i] = dz.at(0, c + i) + dz.at(1, c + i);
      if constexpr (Accumulator::kStrips == 2) {
        sums[i] += tile.row + Accumulator::kStripRows < tile.row_end ? dz.at(2, c + i) + dz.at(3, c + i) : 0;
      }
    }
    exchange_halves<Accumulator::kLanesPerRow>(sums, peer);
    if (own_col + Accumulator::col_step(c) >= cols) continue;
    if constexpr (Accumulator::kStrips == 2) {
      out[Accumulator::col_step(c)] = sums[0];
    } else {
      atomicAdd(out + Accumulator::col_step(c), sums[0]);
    }
  }
}

}  // namespace arcweld::head
