// Numbers the live tokens in order. An objective says which they are, through a reader: `read(token)` gives an `Entry`.
#pragma once

#include <algorithm>

#include <cub/block/block_scan.cuh>

#include "head/live_tokens.cuh"

namespace arcweld::head {

template <class Row>
struct Entry {
  bool is_live = false;
  float dz_bound = 0;  // In backward, about the largest that the token's dz can be.
  Row row{};           // What the epilogues need of it.
  float anchor = 0;    // Scaling makes the largest of these a power of two, which dz's rounding then keeps exact.
};

namespace numbering {

inline constexpr int kThreads = 1024;
inline constexpr int kMostBlocks = 64;

// The power of two that takes `largest` into [2^14, 2^15), as far as fp32 can undo it.
ARCWELD_DEVICE float dz_scale_for(float largest) { return ldexpf(1, 14 - min(max(ilogbf(largest), -100), 100)); }

// In [1, 2).
ARCWELD_DEVICE float mantissa(float anchor) { return anchor > 0 ? scalbnf(anchor, -ilogbf(anchor)) : 1; }

struct Tally {
  int count = 0;
  float largest = 0;  // Of the rows' finite bounds on dz.
  float anchor = 0;

  template <class Row>
  ARCWELD_DEVICE static Tally of(const Entry<Row>& entry) {
    if (!entry.is_live) return {};
    return isfinite(entry.dz_bound) ? Tally{1, entry.dz_bound, entry.anchor} : Tally{1};
  }
  ARCWELD_DEVICE Tally operator+(const Tally& other) const {
    return {count + other.count, fmaxf(largest, other.largest), fmaxf(anchor, other.anchor)};
  }
};

// A block owns `share` consecutive tokens. It tallies all that come before them itself, which is quicker than hearing
// from the other blocks.
template <class Reader, class Row>
__global__ void __launch_bounds__(kThreads)
    number_tokens(const __grid_constant__ Reader read, LiveTokens live, Row* rows, int share) {
  using Scan = cub::BlockScan<Tally, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  gpu::await_previous_kernel_then_release();
  const int first = gpu::block_index() * share;
  const int end = min(first + share, live.capacity);

  Tally earlier;
#pragma unroll 2
  for (int token = gpu::thread_index(); token < first; token += kThreads) earlier = earlier + Tally::of(read(token));
  Tally before;
  Tally total;
  Scan(storage).ExclusiveScan(earlier, before, Tally{}, ::cuda::std::plus{}, total);

  for (int round = first; round < end; round += kThreads) {
    const int token = round + gpu::thread_index();
    const Entry<Row> entry = token < end ? read(token) : Entry<Row>{};
    Tally round_total;
    __syncthreads();
    Scan(storage).ExclusiveScan(Tally::of(entry), before, Tally{}, ::cuda::std::plus{}, round_total);
    const int row = total.count + before.count;
    if (token < end) live.row_of_token[token] = entry.is_live ? row : LiveTokens::kSkipped;
    if (entry.is_live) {
      live.token_of_row[row] = token;
      rows[row] = entry.row;
    }
    total = total + round_total;
  }

  if (end < live.capacity || gpu::thread_index() > 0) return;
  *live.job_claims = 0;
  const float scale = dz_scale_for(total.largest) / mantissa(total.anchor);
  *live.summary = {
      .count = total.count, .cut = live.hidden_split.cut(total.count), .dz_scale = scale, .gradient_factor = 1 / scale};
}

}  // namespace numbering

// Fills `live`, and `rows` with each live token's `Row`.
template <class Reader, class Row>
void number_tokens(const gpu::Stream& stream, const Reader& read, const LiveTokens& live, Row* rows) {
  const int tokens = std::max(live.capacity, 1);  // Even no tokens have a summary.
  const int share = round_up(ceil_div(tokens, numbering::kMostBlocks), numbering::kThreads);
  stream.launch(numbering::number_tokens<Reader, Row>, {ceil_div(tokens, share), numbering::kThreads}, read, live, rows,
                share);
}

}  // namespace arcweld::head
