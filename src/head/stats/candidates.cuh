// Each row's likeliest tokens, without its logits.
//
// The k-th best of any sample of the columns is a threshold that all of the best k reach. So a product over every
// `stride`-th column gives one that about `stride * k` columns pass, however the scores lie, and the next product's
// epilogue lists those. The sample's own best are found in the same way, down to one so small that all of it is listed.
#pragma once

#include <cmath>
#include <functional>

#include "head/columns.cuh"
#include "head/live_tokens.cuh"
#include "head/own_row.cuh"
#include "head/stats/records.h"

namespace arcweld::head {

// All are by packed row.
struct Candidates {
  using Key = topk::Key;

  Candidates(int tokens, int top_k, Arena& arena)
      : k(top_k),
        // Primes, so that no usual period of a vocabulary hides from the sample. The shorter saves memory.
        stride(k <= 64 ? 23 : 11),
        capacity(k == 0 ? 0 : stride * (k + 4 * static_cast<int>(std::ceil(std::sqrt(k))) + 6)),
        keys(Matrix<Key>::take(arena, tokens, capacity + k)),
        thresholds(arena.take<Key>(tokens)),
        counts(arena.take<int>(tokens)) {}

  // That of the first sample.
  [[nodiscard]] int widest_stride(int vocab) const {
    int widest = 1;
    while (ceil_div(vocab, widest) > capacity) widest *= stride;
    return widest;
  }

  // Starts each list with room for a first sample of `size` columns, and with a threshold that every column passes.
  void open(const gpu::Stream& stream, const LiveTokens& live, int size) const;
  // Empties them, with their k-th best as the threshold.
  void narrow(const gpu::Stream& stream, const LiveTokens& live) const;
  // Writes their best to the records.
  void close(const gpu::Stream& stream, const LiveTokens& live, const Records& records) const;

  // Lists the scores of a tile that pass. Its column i is the token `first_id + i * id_step`.
  template <class Accumulator>
  ARCWELD_DEVICE void sift(const Tile& tile, Accumulator& scores, int columns, int first_id, int id_step) const {
    const int row = tile.row + Accumulator::row(own_row());
    const bool has_work = own_row() < Accumulator::kOwnRows && row < tile.row_end && tile.col < columns;
    const float own_least = has_work ? least_score(thresholds[row], first_id + tile.col * id_step) : kNaN;
    uint32_t passed[Accumulator::kOwnRows][2];
    int own_count = 0;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const float least = from_owner(own_least, r);
      passed[r][0] = at_least<0>(tile, scores, r, least, columns);
      passed[r][1] = at_least<1>(tile, scores, r, least, columns);
      deliver(__popc(passed[r][0]) + __popc(passed[r][1]), r, std::plus{}, own_count);
    }
    // All rows make room at once. Behind the products' loads, a few more trips to memory would outlast the next tile.
    const int own_place = own_count > 0 ? atomicAdd(&counts[row], own_count) : 0;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      int place = from_owner(own_place, r) + sum_of_earlier_lanes(__popc(passed[r][0]) + __popc(passed[r][1]));
      list<0>(tile, scores, r, passed[r][0], place, first_id, id_step);
      list<1>(tile, scores, r, passed[r][1], place, first_id, id_step);
    }
  }

  int k;
  int stride;
  int capacity;      // Four deviations above what is expected to pass.
  Matrix<Key> keys;  // The list, and then the best k of those that it had no room for.
  Key* thresholds;
  int* counts;  // Of all that passed.

 private:
  // Past the threshold's id, a tie no longer passes. So a row of equal scores lists no more than any other.
  ARCWELD_DEVICE static float least_score(Key threshold, int first_id) {
    const uint32_t level = topk::level_of(threshold);
    return topk::to_score(level + (~static_cast<uint32_t>(first_id) < static_cast<uint32_t>(threshold) ? 1 : 0));
  }

  // Of the lanes that share a row.
  ARCWELD_DEVICE static int sum_of_earlier_lanes(int count) {
    const int in_pair = gpu::Peer{1}(count);
    const int in_other_pair = gpu::Peer{2}(count + in_pair);
    return (own_row() % 2 == 1 ? in_pair : 0) + (own_row() >= 2 ? in_other_pair : 0);
  }

  // A bit for each of half of the thread's columns. They fit one register, and are half the work to pick from.
  template <int kHalf, class Accumulator>
  ARCWELD_DEVICE static uint32_t at_least(const Tile& tile, Accumulator& scores, int r, float least, int columns) {
    constexpr int kCount = Accumulator::kOwnCols / 2;
    static_assert(kCount < 32);
    uint32_t passed = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (scores.at(r, kHalf * kCount + i) >= least) passed |= 1U << i;
    }
    if (tile.col + Accumulator::kCols <= columns) return passed;
    // Columns past the end are banned, and must not pass even where banned tokens do.
    const int left = min(max(columns - tile.col - Accumulator::col(kHalf * kCount), 0), Accumulator::col_step(kCount));
    return passed & ((1U << (left / 8 * 2 + min(left % 8, 2))) - 1);
  }

  // The warp stays together in every loop. Past one that holds an atomic, the compiler wouldn't count on that again,
  // and would move the mainloop's state out of its uniform registers.
  template <int kHalf, class Accumulator>
  ARCWELD_DEVICE void list(const Tile& tile, Accumulator& scores, int r, uint32_t passed, int& place, int first_id,
                           int id_step) const {
    constexpr int kCount = Accumulator::kOwnCols / 2;
    const int row = tile.row + Accumulator::row(r);
#pragma unroll 1
    for (; team::any(passed != 0); passed &= passed - 1) {
      const int chosen = __ffs(static_cast<int>(passed)) - 1;
      float score = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) score = i == chosen ? scores.at(r, kHalf * kCount + i) : score;
      const int col = tile.col + Accumulator::col(kHalf * kCount) + Accumulator::col_step(chosen);
      const Key key = topk::to_key(score, first_id + col * id_step);
      if (passed != 0 && place < capacity) keys.at(row)[place] = key;
      const bool overflows = passed != 0 && place >= capacity;
      if (team::any(overflows)) sink(row, overflows ? key : 0);
      place += passed != 0 ? 1 : 0;
    }
  }

  // Past the list's end a key sinks through k sorted places, each of which keeps the greater and passes on the lesser.
  // That is slow, and exact in any order of threads.
  ARCWELD_DEVICE void sink(int row, Key key) const {
    auto* best = reinterpret_cast<unsigned long long*>(keys.at(row, capacity));
    if (key != 0 && key < __ldcg(best + k - 1)) key = 0;
#pragma unroll 1
    for (int i = 0; i < k && team::any(key != 0); ++i) {
      if (key != 0) key = gpu::Min{}(key, Key{atomicMax(best + i, key)});
    }
  }
};

// The epilogue of a sample's product.
struct SiftSample {
  static constexpr auto kOutput = gemm::Output::kNone;
  using Carry = gemm::NoCarry;

  Columns columns;
  int first_id;
  int id_step;
  Candidates candidates;
  bool is_first;  // Then a column is its own place in the list.

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& scores, Carry& /*carry*/) const {
    columns.make_scores(tile, scores);
    if (!is_first) return candidates.sift(tile, scores, columns.count, first_id, id_step);
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      __syncwarp();  // Keeps the compiler to one row at a time.
      const int row = tile.row + Accumulator::row(r);
      const int first_col = tile.col + Accumulator::first_col();
      const int left = row < tile.row_end ? columns.count - first_col : 0;
      topk::Key* keys = candidates.keys.at(row) + first_col;
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) {
        const int step = Accumulator::col_step(c);
        if (step < left) keys[step] = topk::to_key(scores.at(r, c), first_id + (first_col + step) * id_step);
      }
    }
  }
};

}  // namespace arcweld::head
