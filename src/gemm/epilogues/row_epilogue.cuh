// Epilogues that see a GEMM's result as rows, after it is rounded to 16 bits.
//
// A lane gets a pack of eight adjacent columns, and a warp whole rows of a tile, so every access to global memory is
// coalesced. What a row epilogue computes has the same bits inside the GEMM and in a kernel of its own behind it.
#pragma once

#include <concepts>

#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"
#include "gemm/callable.h"
#include "gemm/dense_operands.h"

namespace arcweld::gemm {

// The tile that gives a warp one row at a time. An epilogue that joins columns counts on that.
inline constexpr int kWarpCols = gpu::kWarpSize * kPackSize;

template <class T>
using RowPack = gpu::Pack<T, kPackSize>;

// The most rows that follow one `open`.
inline constexpr int kWarpRows = 16;

// `open` gives a lane what it needs for its column, from `first_row` on. That `Lane` then runs on each row, where every
// instruction counts: beside wgmmas, a warp issues only one every few cycles.
//
// `load` starts a row's reads, some k-steps ahead of the call that takes them. It uses none of them, or the warp would
// wait there. With the large tile whole warps make all three calls, and a lane whose column isn't live gets values that
// mean nothing.
template <class Epilogue>
concept RowEpilogue = requires(const Epilogue epilogue, const Epilogue::Lane lane, Column column, int row) {
  { epilogue.open(column, row) } -> std::same_as<typename Epilogue::Lane>;
  requires kIsCallable<typename Epilogue::Lane, int, RowPack<typename Epilogue::Element>, decltype(lane.load(row))>;
};

// One that reads as much as it gets also asks L2 for it.
template <class Lane>
concept Prefetches = requires(const Lane lane, int row) { lane.prefetch(row); };

// Which pack of its row a lane gets. Of paired parts, an even lane has the first's, and the next lane its partner.
template <int kTileN>
ARCWELD_DEVICE int pack_of_lane(const Parts& parts) {
  constexpr int kPacks = kTileN / kPackSize;
  const int lane = gpu::lane_index() % kPacks;
  return parts.is_paired ? lane / 2 + lane % 2 * (kPacks / 2) : lane;
}

// One lane's columns of a matrix. Unless it is live, it reads zeros and drops writes.
template <class T>
struct ColumnView {
  using Value = std::remove_const_t<T>;

  [[nodiscard]] ARCWELD_DEVICE RowPack<Value> load(int row) const {
    RowPack<Value> pack{};
    if (is_live) pack = *at<const RowPack<Value>>(row);
    return pack;
  }

  ARCWELD_DEVICE void prefetch(int row) const {
    if (is_live) gpu::prefetch_line(at<T>(row));
  }

  template <class Pack>
  ARCWELD_DEVICE void store(int row, const Pack& pack) const {
    if (is_live) *at<Pack>(row) = pack;
  }

  template <class Target>
  [[nodiscard]] ARCWELD_DEVICE Target* at(int row) const {
    return reinterpret_cast<Target*>(first + uint64_t{static_cast<uint32_t>(row)} * row_bytes);
  }

  std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>* first;
  uint32_t row_bytes;
  bool is_live;
};

// A matrix that an epilogue reads or writes, if it has data. With a stride of 32 bits, an address is one instruction.
template <class T>
struct RowView {
  RowView() = default;
  RowView(T* data, int64_t row_stride) : data(data), row_bytes(static_cast<uint32_t>(row_stride * sizeof(T))) {}

  [[nodiscard]] ARCWELD_DEVICE ColumnView<T> from(int64_t col, bool is_live) const {
    return {reinterpret_cast<decltype(ColumnView<T>::first)>(data + col), row_bytes, is_live && data != nullptr};
  }

  T* data = nullptr;
  uint32_t row_bytes = 0;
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
  const Column column = parts.locate<kWarpCols>(tile_col, pack_of_lane<kWarpCols>(parts) * kPackSize);
  gpu::await_previous_kernel();
  if (row >= rows) return;
  const auto pack = result.from(column.joined, column.is_live).load(row);
  const auto lane = epilogue.open(column, row);
  lane(row, pack, lane.load(row));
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
