#include <algorithm>

#include <cub/block/block_scan.cuh>

#include "cuda/floats.cuh"
#include "head/live_tokens.cuh"

namespace arcweld::head {
namespace {

constexpr int kNumberingThreads = 1024;
constexpr int kMostNumberingBlocks = 64;
constexpr int kRowThreads = 256;

struct Entry {
  bool is_live = false;
  TokenSlopes row{};
};

ARCWELD_DEVICE Entry read_token(const Forward& pass, int token) {
  const softmax::Token asked = pass.problem.asked[token];
  return {asked.target >= 0, {.target = pass.problem.column_of(asked.target), .log2_factor = asked.map.log2_factor}};
}

ARCWELD_DEVICE Entry read_token(const Backward& pass, int token) {
  const softmax::Token asked = pass.problem.asked[token];
  return {asked.target >= 0 && pass.upstream.reaches(token),
          pass.upstream.slopes(token, pass.problem.column_of(asked.target), asked.map)};
}

// The power of two that takes `largest` into [2^14, 2^15), as far as fp32 can undo it.
ARCWELD_DEVICE float dz_scale_for(float largest) { return ldexpf(1, 14 - min(max(ilogbf(largest), -100), 100)); }

struct Tally {
  int count = 0;
  float largest = 0;  // Of the rows' finite bounds on dz.

  ARCWELD_DEVICE static Tally of(const Entry& entry) {
    if (!entry.is_live) return {};
    const Slopes& slopes = entry.row.slopes;
    const float bound =
        fabsf(slopes.on_target) + fabsf(slopes.on_probability) + fabsf(slopes.on_log) + fabsf(slopes.on_allowed);
    return {1, isfinite(bound) ? bound : 0};
  }
  ARCWELD_DEVICE Tally operator+(const Tally& other) const {
    return {count + other.count, fmaxf(largest, other.largest)};
  }
};

// Numbers the live tokens in order. A block owns `share` consecutive tokens. It tallies all that come before them
// itself, which is quicker than hearing from the other blocks.
template <class Pass>
__global__ void __launch_bounds__(kNumberingThreads)
    number_tokens(const __grid_constant__ Pass pass, LiveTokens live, int share) {
  using Scan = cub::BlockScan<Tally, kNumberingThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  gpu::await_previous_kernel_then_release();
  const int first = gpu::block_index() * share;
  const int end = min(first + share, live.capacity);

  Tally earlier;
#pragma unroll 2
  for (int token = gpu::thread_index(); token < first; token += kNumberingThreads) {
    earlier = earlier + Tally::of(read_token(pass, token));
  }
  Tally before;
  Tally total;
  Scan(storage).ExclusiveScan(earlier, before, Tally{}, ::cuda::std::plus{}, total);

  for (int round = first; round < end; round += kNumberingThreads) {
    const int token = round + gpu::thread_index();
    const Entry entry = token < end ? read_token(pass, token) : Entry{};
    Tally round_total;
    __syncthreads();
    Scan(storage).ExclusiveScan(Tally::of(entry), before, Tally{}, ::cuda::std::plus{}, round_total);
    const int row = total.count + before.count;
    if (token < end) live.row_of_token[token] = entry.is_live ? row : LiveTokens::kSkipped;
    if (entry.is_live) {
      live.token_of_row[row] = token;
      live.rows[row] = entry.row;
    }
    total = total + round_total;
  }

  if (end < live.capacity || gpu::thread_index() > 0) return;
  *live.job_claims = 0;
  const float scale = dz_scale_for(total.largest);
  *live.summary = {
      .count = total.count, .cut = live.hidden_split.cut(total.count), .dz_scale = scale, .gradient_factor = 1 / scale};
}

// Warp i copies token i to its row, and zeroes row i if that is padding. `Piece` is what a lane moves at once.
template <class T, class Piece>
__global__ void __launch_bounds__(kRowThreads) pack_hidden(const __grid_constant__ Rows hidden, LiveTokens live) {
  constexpr int kPieceSize = std::is_same_v<Piece, T> ? 1 : gpu::kVectorSize<T>;
  gpu::await_previous_kernel();
  const int index = gpu::warp_index_in_grid();
  if (index >= live.capacity) return;
  const auto packed_row = [&](int row) {
    return reinterpret_cast<Piece*>(static_cast<T*>(live.packed_hidden) + int64_t{row} * live.pitch);
  };
  const int pieces = live.width / kPieceSize;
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

// Block i writes token i's gradient.
template <class T>
__global__ void __launch_bounds__(kRowThreads) unpack_gradient(LiveTokens live, Matrix<float> totals, T* gradient) {
  gpu::await_previous_kernel();
  const int row = live.row_of_token[gpu::block_index()];
  const LiveSummary summary = *live.summary;
  // NOLINTNEXTLINE(readability-avoid-nested-conditional-operator)
  const int parts = row < 0 ? 0 : row < summary.cut.whole_rows ? 1 : summary.cut.parts;
  const int64_t part_stride = (summary.count - summary.cut.whole_rows) * totals.row_stride;
  T* destination = gradient + int64_t{gpu::block_index()} * live.width;
#pragma unroll 4
  for (int col = gpu::thread_index(); col < live.width; col += kRowThreads) {
    float total = parts > 0 ? *totals.at(row, col) : 0.0F;
    for (int part = 1; part < parts; ++part) total += totals.at(row, col)[part * part_stride];
    destination[col] = summary.gradient_factor * total;
  }
}

template <class Pass>
void pack_tokens(const gpu::Stream& stream, const Pass& pass, const LiveTokens& live) {
  const Problem& problem = pass.problem;
  const int tokens = std::max(problem.tokens, 1);  // Even no tokens have a summary.
  const int share = round_up(ceil_div(tokens, kMostNumberingBlocks), kNumberingThreads);
  stream.launch(number_tokens<Pass>, {ceil_div(tokens, share), kNumberingThreads}, pass, live, share);
  gpu::with_float_type(problem.hidden.dtype, [&]<class T>(T) {
    const bool in_vectors = problem.hidden.is_vectorizable() && problem.width % gpu::kVectorSize<T> == 0;
    stream.launch(in_vectors ? pack_hidden<T, uint4> : pack_hidden<T, T>,
                  {ceil_div(problem.tokens, kRowThreads / gpu::kWarpSize), kRowThreads}, problem.hidden, live);
  });
}

}  // namespace

LiveTokens::LiveTokens(const Problem& problem, Arena& arena)
    : capacity(problem.tokens),
      width(problem.width),
      pitch(round_up(width, 8)),
      summary(arena.take<LiveSummary>(1)),
      job_claims(arena.take<unsigned>(1)),
      row_of_token(arena.take<int>(capacity)),
      token_of_row(arena.take<int>(capacity)),
      rows(arena.take<TokenSlopes>(capacity)),
      packed_hidden(arena.take<std::byte>(size_of(problem.hidden.dtype) * capacity * pitch)) {}

void LiveTokens::pack(const gpu::Stream& stream, const Forward& pass) const { pack_tokens(stream, pass, *this); }

void LiveTokens::pack(const gpu::Stream& stream, const Backward& pass) const { pack_tokens(stream, pass, *this); }

void LiveTokens::unpack_hidden_gradient(const gpu::Stream& stream, const Backward& pass,
                                        const Matrix<float>& totals) const {
  gpu::with_float_type(pass.grad_hidden_dtype, [&]<class T>(T) {
    stream.launch(unpack_gradient<T>, {capacity, kRowThreads}, *this, totals, static_cast<T*>(pass.grad_hidden));
  });
}

}  // namespace arcweld::head
