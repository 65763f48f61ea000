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

inline constexpr int kWarpRows = 16;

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
      : staging_(staging), parts_(parts), rows_(rows), epilogue_(epilogue) {}

  // The tile before is done. The next has the warp's rows from `first_row` of the result on.
  ARCWELD_DEVICE void aim_at(int first_row, int tile_col) {
    column_ = parts_.locate<kTileN>(tile_col, pack_of_lane<kTileN>(parts_) * kPackSize);
    first_row_ = first_row;
    live_rows_ = rows_ - first_row;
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
      const Place place = place_of(pass);
      const auto inputs = epilogue_.load(place);
      __syncwarp();
      meanwhile(pass);
      if (pass * kRowsPerPass >= live_rows_) continue;
      if (kHoldsLowerHalf && pass == kPasses / 2) stage(lower_, kWarpRows / 2);
      const uint4 words = staging_.at(place.row - first_row_, pack_of_lane<kTileN>(parts_));
      epilogue_(place, std::bit_cast<RowPack<Element>>(words), inputs);
    }
    __syncwarp();
  }

  // For the last tile, whose loads have nothing to hide behind.
  ARCWELD_DEVICE void finish() {
    if constexpr (Prefetches<Epilogue>) {
#pragma unroll 1
      for (int pass = 1; pass < kPasses; ++pass) epilogue_.prefetch(place_of(pass));
    }
    run([](int /*pass*/) {});
  }

 private:
  using Element = Epilogue::Element;
  static constexpr bool kHoldsLowerHalf = Staging::kRows < kWarpRows;
  static constexpr int kPacksPerStore = 4;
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

  [[nodiscard]] ARCWELD_DEVICE Place place_of(int pass) const {
    const int row = pass * kRowsPerPass + gpu::lane_index() / Staging::kPacks;
    Place place{first_row_ + row, column_};
    place.column.is_live &= row < live_rows_;
    return place;
  }

  Staging& staging_;
  const Parts& parts_;
  int rows_;
  const Epilogue& epilogue_;

  Half lower_ = {};
  Column column_{};
  int first_row_ = 0;
  int live_rows_ = 0;
};

}  // namespace arcweld::gemm::sm90
