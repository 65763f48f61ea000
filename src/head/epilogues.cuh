// What becomes of a tile of hidden . weight^T while it is still in registers.
#pragma once

#include "cuda/floats.cuh"
#include "head/live_tokens.cuh"

namespace arcweld::head {

using gemm::Tile;

// The part of the vocabulary that a product covers, and how its sums become scores.
struct Columns {
  int first;
  int count;
  const void* bias;  // Of the whole vocabulary. May be null.
  DType bias_dtype;
  int64_t bias_stride;
  ScoreMap map;

  static Columns of(const Problem& problem, int first, int count) {
    return {first, count, problem.bias.data, problem.bias.dtype, problem.bias.strides[0], problem.map};
  }

  template <class Fragment>
  ARCWELD_DEVICE void make_scores(const Tile& tile, Fragment& sums) const {
    if (bias != nullptr || tile.col + Fragment::kCols > count) add_bias(tile, sums);
    if (map.is_capped()) sums.transform([&](float raw, int /*r*/, int /*c*/) { return map.cap(raw); });
  }

 private:
  // Columns past the end are banned like any other token. Each lane loads one of every 32 biases and passes it round.
  template <class Fragment>
  ARCWELD_DEVICE void add_bias(const Tile& tile, Fragment& sums) const {
    float loaded[Fragment::kCols / gpu::kWarpSize];
#pragma unroll
    for (int i = 0; i < Fragment::kCols / gpu::kWarpSize; ++i) {
      const int col = tile.col + i * gpu::kWarpSize + gpu::lane_index();
      loaded[i] = col < count ? 0 : -kInfinity;
      if (col < count && bias != nullptr) loaded[i] = gpu::load_float(bias, bias_dtype, (first + col) * bias_stride);
    }
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; ++c) {
      const float value = __shfl_sync(gpu::kAllLanes, loaded[Fragment::col_step(c) / gpu::kWarpSize],
                                      Fragment::col(c) % gpu::kWarpSize);
#pragma unroll
      for (int r = 0; r < Fragment::kOwnRows; ++r) sums.at(r, c) += value;
    }
  }
};

// Merges the sums of each `kLanes` neighbouring lanes into the first of them, in a fixed order.
template <int kLanes>
ARCWELD_DEVICE void merge_lanes(PartialSum& own, const ScoreMap& map) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    own.merge({__shfl_xor_sync(gpu::kAllLanes, own.max, distance), __shfl_xor_sync(gpu::kAllLanes, own.sum, distance)},
              map);
  }
}

// Forward: an online log-sum-exp. A thread keeps a running sum over its own columns of each of its rows, and the lanes
// of a row meet only at the end of a chain.
struct SumExponentials {
  static constexpr bool kStoresTile = false;
  using Carry = PartialSum;

  Columns columns;
  const LiveToken* rows;
  Matrix<PartialSum> partial_sums;  // [row, chain]
  float* target_scores;

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& tile, Fragment& scores, PartialSum* running) const {
    int targets[Fragment::kOwnRows];
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      const int row = tile.row + Fragment::row(r);
      targets[r] = row < tile.row_end ? rows[row].target : -1;
      if (tile.opens_chain) running[r] = {};
    }
    columns.make_scores(tile, scores);
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) running[r].merge(sum_row(scores, r), columns.map);
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) keep_target_score(tile, scores, r, targets[r]);
    if (!tile.closes_chain) return;
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      merge_lanes<Fragment::kLanesPerRow>(running[r], columns.map);
      const int row = tile.row + Fragment::row(r);
      if (row < tile.row_end && Fragment::first_col() == 0) *partial_sums.at(row, tile.chain) = running[r];
    }
  }

 private:
  // A row's target is in one tile of hundreds, so the search is behind a branch.
  template <class Fragment>
  ARCWELD_DEVICE void keep_target_score(const Tile& tile, Fragment& scores, int r, int target) const {
    const int step = target - tile.col - Fragment::first_col();
    if (step < 0 || step >= Fragment::kCols || step % 8 >= 2) return;
    float score = 0;
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; ++c) score = step == Fragment::col_step(c) ? scores.at(r, c) : score;
    target_scores[tile.row + Fragment::row(r)] = score;
  }

  template <class Fragment>
  ARCWELD_DEVICE PartialSum sum_row(Fragment& scores, int r) const {
    PartialSum row;
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; ++c) row.max = fmaxf(row.max, scores.at(r, c));
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; ++c) row.sum += columns.map.exp_below(scores.at(r, c), row.max);
    return row;
  }
};

// Backward: dz, times `LiveSummary::dz_scale`. It is 0 in the padding that follows the live rows.
struct MakeDz {
  static constexpr bool kStoresTile = true;
  using Carry = gemm::NoCarry;

  Columns columns;
  const LiveToken* rows;
  const LiveSummary* summary;
  Matrix<float> warp_sums;  // For the bias's gradient: dz before rounding, summed over each warp's rows. May be null.

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& tile, Fragment& sums, Carry* /*carries*/) const {
    columns.make_scores(tile, sums);
    if (columns.map.is_capped()) {
      differentiate<true>(tile, sums);
    } else {
      differentiate<false>(tile, sums);
    }
    if (warp_sums.data != nullptr && tile.row < tile.row_end) sum_over_warp(tile, sums);
  }

  // The rows of `warp_sums` that this many live rows fill.
  ARCWELD_INLINE static int warp_sum_rows(int live_rows) { return ceil_div(live_rows, kRowsPerGroup) * kWarpsPerGroup; }

 private:
  static constexpr int kRowsPerGroup = LiveTokens::kRowGranule;
  static constexpr int kWarpsPerGroup = gpu::kWarpgroupSize / gpu::kWarpSize;

  // Eight lanes hold terms of the same eight columns. In each exchange a lane gives away half of the columns that it
  // has left, so that it ends with the whole sum of one.
  template <class Fragment>
  ARCWELD_DEVICE void sum_over_warp(const Tile& tile, Fragment& dz) const {
    static_assert(Fragment::kStrips * Fragment::kStripRows == kRowsPerGroup);
    constexpr int kPeers = gpu::kWarpSize / Fragment::kLanesPerRow;
    const int peer = gpu::lane_index() / Fragment::kLanesPerRow;
    const int own_col = tile.col + Fragment::col(peer);
    float* out = warp_sums.at(warp_sum_rows(tile.row) + gpu::warp_index_in_group()) + own_col;
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; c += kPeers) {
      float sums[kPeers];
#pragma unroll
      for (int i = 0; i < kPeers; ++i)
        sums[i] = (dz.at(0, c + i) + dz.at(1, c + i)) + (dz.at(2, c + i) + dz.at(3, c + i));
#pragma unroll
      for (int half = kPeers / 2; half > 0; half /= 2) {
        const bool keeps_upper = (peer & half) != 0;
#pragma unroll
        for (int i = 0; i < half; ++i) {
          const float kept = keeps_upper ? sums[half + i] : sums[i];
          const float given = keeps_upper ? sums[i] : sums[half + i];
          sums[i] = kept + __shfl_xor_sync(gpu::kAllLanes, given, half * Fragment::kLanesPerRow);
        }
      }
      if (own_col + Fragment::col_step(c) < columns.count) out[Fragment::col_step(c)] = sums[0];
    }
  }

  template <bool kCapped, class Fragment>
  ARCWELD_DEVICE void differentiate(const Tile& tile, Fragment& scores) const {
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      __syncwarp();  // Keeps the compiler to one row at a time. It has no registers to interleave them.
      const int row = tile.row + Fragment::row(r);
      const LiveToken token = row < tile.row_end ? rows[row] : LiveToken{};
      const float factor = token.upstream * summary->dz_scale;
      const int target_step = token.target - (columns.first + tile.col + Fragment::first_col());
#pragma unroll
      for (int c = 0; c < Fragment::kOwnCols; ++c) {
        float& score = scores.at(r, c);
        score =
            factor * logp_slope<kCapped>(score, Fragment::col_step(c) == target_step, token.normalizer, columns.map);
      }
    }
  }
};

}  // namespace arcweld::head
