// Runs a row epilogue on one tile while the tensor cores multiply the next.
//
// A warp owns 16 rows of the tile, as it owns their accumulators, and never waits for another warp. It rounds them,
// which frees the accumulators, and turns them into rows through 4 KiB of shared memory of its own. That holds only the
// upper eight rows of the widest tile, so the lower ones wait in registers. The rows are then spread evenly over the
// next tile's k-steps, and so is their traffic to memory.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "gemm/epilogues/row_epilogue.cuh"
#include "gemm/tile/accumulator.cuh"

namespace arcweld::gemm::sm90 {

template <int kTileN>
struct WarpRows {
  static constexpr int kPacks = kTileN / kPackSize;
  static constexpr int kRows = kTileN == kWarpCols ? kWarpRows / 2 : kWarpRows;

  // The swizzle puts the eight rows that stmatrix writes together in different banks.
  ARCWELD_DEVICE uint4& at(int row, int pack) {
    return packs[row & (kRows - 1)][pack ^ (row & (kPacks < 8 ? kPacks - 1 : 7))];
  }

  uint4 packs[kRows][kPacks];
};

template <int kTileN, RowEpilogue Epilogue>
class DeferredRows {
 public:
  using Staging = WarpRows<kTileN>;
  static constexpr int kRowsPerPass = gpu::kWarpSize / Staging::kPacks;
  static constexpr int kPasses = kWarpRows / kRowsPerPass;

  ARCWELD_DEVICE DeferredRows(Staging& staging, const Parts& parts, int rows, const Epilogue& epilogue)
      : staging_(staging),
        parts_(parts),
        rows_(rows),
        epilogue_(epilogue),
        lane_(epilogue.open({}, 0)),
        first_row_(rows) {}

  // The tile before is done. The next has the warp's rows from `first_row` of the result on.
  ARCWELD_DEVICE void aim_at(int first_row, int tile_col) {
    const Column column = parts_.locate<kTileN>(tile_col, pack_of_lane<kTileN>(parts_) * kPackSize);
    lane_ = epilogue_.open(column, min(first_row, rows_ - 1));
    first_row_ = first_row;
    prefetch(0, kPrefetchPasses);
  }

  // Takes over that tile's accumulators.
  ARCWELD_DEVICE void hold(Accumulator<1, kTileN>& accumulators) {
    Half upper;
    round(accumulators, 0, upper);
    round(accumulators, 1, lower_);
    stage(upper, 0);
    if constexpr (!kHoldsLowerHalf) stage(lower_, kWarpRows / 2);
  }

  // Runs the epilogue on what it holds. `meanwhile(pass)` comes between a pass's loads and their use. Loads must not
  // cross the loop's back edge, or ptxas waits for them there.
  template <class Meanwhile>
  ARCWELD_DEVICE void run(const Meanwhile& meanwhile) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = row_of(pass);
      const auto inputs = lane_.load(min(row, rows_ - 1));
      if (pass + kPrefetchPasses < kPasses) prefetch(pass + kPrefetchPasses, 1);
      __syncwarp();
      meanwhile(pass);
      if (row >= rows_) continue;
      if (kHoldsLowerHalf && pass == kPasses / 2) stage(lower_, kWarpRows / 2);
      lane_(row, std::bit_cast<RowPack<Element>>(staging_.at(row - first_row_, pack_of_lane<kTileN>(parts_))), inputs);
    }
    __syncwarp();
  }

  // For the last tile, whose loads have nothing to hide behind.
  ARCWELD_DEVICE void finish() {
    prefetch(kPrefetchPasses, kPasses - kPrefetchPasses);
    run([](int /*pass*/) {});
  }

 private:
  using Element = Epilogue::Element;
  static constexpr bool kHoldsLowerHalf = Staging::kRows < kWarpRows;
  static constexpr int kPacksPerStore = 4;
  // Below a K of about 2048, one pass's k-steps are shorter than memory's latency.
  static constexpr int kPrefetchPasses = 2;
  // Across a warp, each word is eight rows of one pack.
  using Half = uint32_t[Staging::kPacks / kPacksPerStore][kPacksPerStore];

  ARCWELD_DEVICE static void round(Accumulator<1, kTileN>& accumulators, int half, Half& words) {
#pragma unroll
    for (int pack = 0; pack < Staging::kPacks; ++pack) {
      words[pack / kPacksPerStore][pack % kPacksPerStore] =
          gpu::pack_pair<Element>(accumulators.at(half, 2 * pack), accumulators.at(half, 2 * pack + 1));
    }
  }

  ARCWELD_DEVICE void stage(const Half& words, int first_row) {
    __syncwarp();  // Every lane has read what was there.
#pragma unroll
    for (int pack = 0; pack < Staging::kPacks; pack += kPacksPerStore) {
      uint4& line = staging_.at(first_row + gpu::lane_index() % 8, pack + gpu::lane_index() / 8);
      gpu::store_matrices<false>(&line, words[pack / kPacksPerStore]);
    }
    __syncwarp();
  }

  ARCWELD_DEVICE void prefetch(int first_pass, int count) const {
    if constexpr (Prefetches<typename Epilogue::Lane>) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) lane_.prefetch(min(row_of(first_pass + i), rows_ - 1));
    }
  }

  [[nodiscard]] ARCWELD_DEVICE int row_of(int pass) const {
    return first_row_ + pass * kRowsPerPass + gpu::lane_index() / Staging::kPacks;
  }

  Staging& staging_;
  const Parts& parts_;
  int rows_;
  const Epilogue& epilogue_;

  Epilogue::Lane lane_;
  int first_row_;
  Half lower_ = {};
};

}  // namespace arcweld::gemm::sm90
