// Epilogues that see a GEMM's result as rows, after it is rounded to 16 bits.
//
// A lane gets a pack of eight adjacent columns, and a warp whole rows of a tile, so every access to global memory is
// coalesced. What a row epilogue computes has the same bits inside the GEMM and in a kernel of its own behind it.
#pragma once

#include <concepts>

#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"
#include "gemm/dense_operands.h"

namespace arcweld::gemm {

// The tile that gives a warp one row at a time. An epilogue that joins columns counts on that.
inline constexpr int kWarpCols = gpu::kWarpSize * kPackSize;

template <class T>
using RowPack = gpu::Pack<T, kPackSize>;

// Of a lane's pack. A lane outside the result still runs the epilogue, for its shuffles, on values that mean nothing.
struct Place {
  int row;
  Column column;

  [[nodiscard]] ARCWELD_DEVICE bool is_live() const { return column.is_live; }
};

// `load` starts the reads of an epilogue's `Inputs`, some k-steps ahead of the call that takes them. It uses none of
// them, or the warp would wait there. Whole warps make both calls.
template <class Epilogue>
concept RowEpilogue = requires(const Epilogue epilogue, Place place, RowPack<typename Epilogue::Element> pack) {
  { epilogue.load(place) } -> std::same_as<typename Epilogue::Inputs>;
  epilogue(place, pack, epilogue.load(place));
};

// One that reads as much as it gets also asks L2 for it.
template <class Epilogue>
concept Prefetches = requires(const Epilogue epilogue, Place place) { epilogue.prefetch(place); };

// Which pack of its row a lane gets. Of paired parts, an even lane has the first's, and the next lane its partner.
template <int kTileN>
ARCWELD_DEVICE int pack_of_lane(const Parts& parts) {
  constexpr int kPacks = kTileN / kPackSize;
  const int lane = gpu::lane_index() % kPacks;
  return parts.is_paired ? lane / 2 + lane % 2 * (kPacks / 2) : lane;
}

// A matrix that an epilogue reads or writes. Without data, as outside the result, it reads zeros and drops writes.
template <class T>
struct RowView {
  using Value = std::remove_const_t<T>;

  template <int kSize = kPackSize>
  [[nodiscard]] ARCWELD_DEVICE gpu::Pack<Value, kSize> load(const Place& place, int col) const {
    gpu::Pack<Value, kSize> pack{};
    if (has(place)) pack = *reinterpret_cast<const gpu::Pack<Value, kSize>*>(data + place.row * row_stride + col);
    return pack;
  }

  ARCWELD_DEVICE void prefetch(const Place& place, int col) const {
    if (has(place)) gpu::prefetch_line(data + place.row * row_stride + col);
  }

  template <int kSize>
  ARCWELD_DEVICE void store(const Place& place, int col, const gpu::Pack<T, kSize>& pack) const {
    if (has(place)) *reinterpret_cast<gpu::Pack<T, kSize>*>(data + place.row * row_stride + col) = pack;
  }

  [[nodiscard]] ARCWELD_DEVICE bool has(const Place& place) const { return place.is_live() && data != nullptr; }

  T* data = nullptr;
  int64_t row_stride = 0;
};

namespace rows {

inline constexpr int kWarps = 8;

// A warp owns one row of one tile.
template <RowEpilogue Epilogue>
__global__ void __launch_bounds__(kWarps* gpu::kWarpSize)
    epilogue_kernel(RowView<const typename Epilogue::Element> result, int rows, const __grid_constant__ Parts parts,
                    int tiles, const __grid_constant__ Epilogue epilogue) {
  const int row = gpu::block_index() / tiles * kWarps + gpu::warp_index();
  const int tile_col = gpu::block_index() % tiles * kWarpCols;
  const Place place{row, parts.locate<kWarpCols>(tile_col, pack_of_lane<kWarpCols>(parts) * kPackSize)};
  gpu::await_previous_kernel();
  if (row >= rows) return;
  const auto pack = result.load(place, place.column.joined);
  epilogue(place, pack, epilogue.load(place));
}

}  // namespace rows

// Runs an epilogue on a GEMM's stored `result`, which has the parts side by side.
template <RowEpilogue Epilogue>
void launch_epilogue(const gpu::Stream& stream, const RowView<const typename Epilogue::Element>& result, int rows,
                     const Parts& parts, const Epilogue& epilogue) {
  const int tiles = parts.tiles(kWarpCols);
  const gpu::Grid grid{.blocks = int64_t{ceil_div(rows, rows::kWarps)} * tiles,
                       .threads = rows::kWarps * gpu::kWarpSize};
  stream.launch(rows::epilogue_kernel<Epilogue>, grid, result, rows, parts, tiles, epilogue);
}

}  // namespace arcweld::gemm
