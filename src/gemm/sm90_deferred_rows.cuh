// Runs a row epilogue on one tile while the tensor cores multiply the next.
//
// A warp owns 16 rows of the tile, as it owns their accumulators, and never waits for another warp. It rounds them,
// which frees the accumulators, and turns them into rows through 4 KiB of shared memory of its own. That holds only the
// upper eight rows of the widest tile, so the lower ones wait in registers. The rows are then spread evenly over the
// next tile's k-steps, and so is their traffic to memory.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "gemm/product.cuh"
#include "gemm/row_epilogue.cuh"

namespace arcweld::gemm::sm90 {

inline constexpr int kWarpRows = 16;

template <int kTileN>
struct WarpRows {
  static constexpr int kPacks = kTileN / kPackSize;
  static constexpr int kRows = kTileN == kWarpCols ? kWarpRows / 2 : kWarpRows;

  // The swizzle puts the eight rows that stmatrix writes together in different banks.
  ARCWELD_DEVICE uint4& at(int row, int pack) { return packs[row % kRows][pack ^ (row % (kPacks < 8 ? kPacks : 8))]; }

  uint4 packs[kRows][kPacks];
};

template <int kTileN, RowEpilogue Epilogue>
class DeferredRows {
 public:
  using Staging = WarpRows<kTileN>;

  ARCWELD_DEVICE DeferredRows(Staging& staging, const Parts& parts, int rows, const Epilogue& epilogue)
      : staging_(staging), parts_(parts), rows_(rows), epilogue_(epilogue) {}

  // Takes over a warp's accumulators, from `first_row` of the result on. The tile before is done.
  ARCWELD_DEVICE void hold(Fragment<1, kTileN>& accumulators, int first_row, int tile_col) {
    Half upper;
    round(accumulators, 0, upper);
    round(accumulators, 1, lower_);
    stage(upper, 0);
    if constexpr (!kHoldsLowerHalf) stage(lower_, kWarpRows / 2);
    place_ = {first_row + gpu::lane_index() / Staging::kPacks,
              parts_.locate<kTileN>(tile_col, pack_of_lane<kTileN>(parts_) * kPackSize)};
    passes_left_ = min(kPasses, ceil_div(rows_ - first_row, kRowsPerPass));
    load_inputs();
  }

  // Follows each of a tile's `steps` k-steps, and has done every pass after the last. `credit` starts below `steps`.
  ARCWELD_DEVICE void keep_pace(int& credit, int steps) {
#pragma unroll 1
    for (credit += kPasses; credit >= steps && passes_left_ > 0; credit -= steps) do_pass();
  }

  ARCWELD_DEVICE void finish() {
#pragma unroll 1
    while (passes_left_ > 0) do_pass();
  }

 private:
  using Element = Epilogue::Element;
  static constexpr int kRowsPerPass = gpu::kWarpSize / Staging::kPacks;
  static constexpr int kPasses = kWarpRows / kRowsPerPass;
  static constexpr bool kHoldsLowerHalf = Staging::kRows < kWarpRows;
  static constexpr int kPacksPerStore = 4;
  // Across a warp, each word is eight rows of one pack.
  using Half = uint32_t[Staging::kPacks / kPacksPerStore][kPacksPerStore];

  ARCWELD_DEVICE static void round(Fragment<1, kTileN>& accumulators, int half, Half& words) {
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

  ARCWELD_DEVICE void load_inputs() {
    place_.column.is_live &= passes_left_ > 0 && place_.row < rows_;
    inputs_ = epilogue_.load(place_);
  }

  ARCWELD_DEVICE void do_pass() {
    const int row = static_cast<int>(static_cast<unsigned>(place_.row) % kWarpRows);
    if (kHoldsLowerHalf && row == kWarpRows / 2) stage(lower_, row);
    epilogue_(place_, std::bit_cast<RowPack<Element>>(staging_.at(row, pack_of_lane<kTileN>(parts_))), inputs_);
    place_.row += kRowsPerPass;
    --passes_left_;
    load_inputs();
    __syncwarp();  // For the wgmmas that follow.
  }

  Staging& staging_;
  const Parts& parts_;
  int rows_;
  const Epilogue& epilogue_;

  Half lower_ = {};
  Place place_{};
  Epilogue::Inputs inputs_{};
  int passes_left_ = 0;
};

}  // namespace arcweld::gemm::sm90
