#include "cuda/floats.cuh"
#include "head/live_tokens.cuh"

namespace arcweld::head {
namespace {

constexpr int kRowThreads = 256;

// Warp i copies token i to its row, and zeroes row i if that is padding. `Piece` is what a lane moves at once.
template <class T, class Piece>
__global__ void __launch_bounds__(kRowThreads)
    pack_hidden(const __grid_constant__ Rows hidden, LiveTokens live, PackedHidden packed) {
  constexpr int kPieceSize = std::is_same_v<Piece, T> ? 1 : gpu::kVectorSize<T>;
  gpu::await_previous_kernel();
  const int index = gpu::warp_index_in_grid();
  if (index >= live.capacity) return;
  const auto packed_row = [&](int row) {
    return reinterpret_cast<Piece*>(static_cast<T*>(packed.data) + int64_t{row} * packed.pitch);
  };
  const int pieces = packed.width / kPieceSize;
  const int count = live.summary->count;

  if (const int row = live.row_of_token[index]; row >= 0) {
    constexpr int kLoadsInFlight = 8;
    const auto* source = reinterpret_cast<const Piece*>(hidden.row<T>(index));
    Piece* destination = packed_row(row);
    for (int first = gpu::lane_index(); first < pieces; first += kLoadsInFlight * gpu::kWarpSize) {
      Piece loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0, at = first; i < kLoadsInFlight; ++i, at += gpu::kWarpSize) {
        if (at < pieces) loaded[i] = source[at * hidden.column_stride];
      }
#pragma unroll
      for (int i = 0, at = first; i < kLoadsInFlight; ++i, at += gpu::kWarpSize) {
        if (at < pieces) destination[at] = loaded[i];
      }
    }
  }
  if (index >= count && index < round_up(count, LiveTokens::kRowGranule)) {
    for (int at = gpu::lane_index(); at < pieces; at += gpu::kWarpSize) packed_row(index)[at] = Piece{};
  }
}

}  // namespace

LiveTokens::LiveTokens(int tokens, Arena& arena)
    : capacity(tokens),
      summary(arena.take<LiveSummary>(1)),
      job_claims(arena.take<unsigned>(1)),
      row_of_token(arena.take<int>(capacity)),
      token_of_row(arena.take<int>(capacity)) {}

PackedHidden::PackedHidden(const Operands& head, Arena& arena)
    : capacity(head.tokens),
      width(head.width),
      pitch(pitch_for(width)),
      data(arena.take<std::byte>(size_of(head.hidden.dtype) * capacity * pitch)) {}

void PackedHidden::pack(const gpu::Stream& stream, const Rows& hidden, const LiveTokens& live) const {
  gpu::with_float_type(hidden.dtype, [&]<class T>(T) {
    const bool in_vectors = hidden.is_vectorizable() && width % gpu::kVectorSize<T> == 0;
    stream.launch(in_vectors ? pack_hidden<T, uint4> : pack_hidden<T, T>,
                  {ceil_div(capacity, kRowThreads / gpu::kWarpSize), kRowThreads}, hidden, live, *this);
  });
}

}  // namespace arcweld::head
