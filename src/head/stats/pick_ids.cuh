// Copies the scores of each row's ids from the dense product's tiles to its record.
#pragma once

#include <algorithm>

#include "head/columns.cuh"
#include "head/live_tokens.cuh"
#include "head/own_row.cuh"
#include "head/stats/stats.h"

namespace arcweld::head {

// Behind the products' loads, a bisection of a whole list would outlast the next tile. So the columns are cut into
// buckets of whole tiles, and each row has an index of where a bucket's ids start.
struct PickIds {
  static constexpr int kMostBuckets = 255;

  PickIds(const FullForward& pass, const LiveTokens& live, int tile_cols, Arena& arena)
      : ids(pass.sorted),
        records(pass.records),
        token_of_row(live.token_of_row),
        first_id(pass.dense.problem.first_token),
        columns(pass.dense.problem.vocab),
        bucket_cols(round_up(std::max(ceil_div(columns, kMostBuckets), 1), tile_cols)),
        starts(Matrix<int>::take(arena, pass.picks_ids() ? ceil_div(columns, bucket_cols) + 1 : 0, live.capacity)) {}

  [[nodiscard]] ARCWELD_INLINE bool is_wanted() const { return starts.rows > 0; }

  // Fills `starts`, once the tokens are numbered.
  void index(const gpu::Stream& stream, const LiveTokens& live) const;

  // A row's owner finds its ids in the tile, and the lane that has an id's column writes it.
  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& scores) const {
    const int row = tile.row + Accumulator::row(own_row());
    const int tile_id = first_id + tile.col;
    int own_token = 0;
    int own_first = 0;
    int own_end = 0;
    if (own_row() < Accumulator::kOwnRows && row < tile.row_end && tile.col < columns) {
      own_token = token_of_row[row];
      const int start = starts.at(tile.col / bucket_cols)[row];
      const int end = starts.at(tile.col / bucket_cols + 1)[row];
      const Listed* entries = ids.entries.at(own_token);
      own_end = own_first = start + SortedList{entries + start, end - start}.lower_bound(tile_id);
      while (own_end < end && entries[own_end].id < tile_id + Accumulator::kCols) ++own_end;
    }
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      __syncwarp();
      const int token = from_owner(own_token, r);
      const int end = from_owner(own_end, r);
#pragma unroll 1
      for (int index = from_owner(own_first, r); index < end; ++index) {
        const Listed entry = ids.entries.at(token)[index];
        const int step = entry.id - tile_id - Accumulator::first_col();
        if (Accumulator::has_step(step)) records.scores(token)[entry.slot] = scores.pick(r, step);
      }
    }
    __syncwarp();
  }

  SortedLists ids;
  Records records;
  const int* token_of_row;
  int first_id;
  int columns;
  int bucket_cols;
  Matrix<int> starts;  // By bucket and packed row.
};

}  // namespace arcweld::head
