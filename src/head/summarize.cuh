// Forward's epilogue: an online softmax over a tile that is still in registers.
#pragma once

#include <functional>

#include "cuda/reduce.cuh"
#include "head/columns.cuh"
#include "head/head.h"
#include "head/own_row.cuh"

namespace arcweld::head {

// A `Summary` for each row and chain, in planes. Those that no result needs are null.
struct ChainSummaries {
  // Enough to occupy every SM with a single row of tiles, at under 4 KiB a token.
  static constexpr int kMost = 240;

  ChainSummaries(const Forward& pass, int chains, Arena& arena) : per_row(chains) {
    const int64_t count = int64_t{pass.problem.tokens} * chains;
    target_scores = arena.take<float>(pass.problem.tokens);
    sums = arena.take<float2>(count);
    if (pass.results.needs_moment()) moments = arena.take<float>(count);
    if (pass.results.needs_argmax()) argmaxes = arena.take<int>(count);
    if (pass.results.needs_total()) totals = arena.take<Total>(count);
    if (pass.results.objective.weighs_columns()) allowed_weight = arena.take<float>(1);
  }

  ARCWELD_DEVICE void store(int row, int chain, const Summary& summary) const {
    const int64_t at = int64_t{row} * per_row + chain;
    sums[at] = {summary.max, summary.sum};
    if (moments != nullptr) moments[at] = summary.moment;
    if (argmaxes != nullptr) argmaxes[at] = summary.argmax;
    if (totals != nullptr) totals[at] = {summary.total, summary.allowed};
  }

  [[nodiscard]] ARCWELD_DEVICE Summary load(int row, int chain) const {
    const int64_t at = int64_t{row} * per_row + chain;
    const float2 sum = sums[at];
    const Total total = totals != nullptr ? totals[at] : Total{};
    return {.max = sum.x,
            .sum = sum.y,
            .moment = moments != nullptr ? moments[at] : 0,
            .argmax = argmaxes != nullptr ? argmaxes[at] : softmax::kNoColumn,
            .total = total.total,
            .allowed = total.allowed};
  }

  struct alignas(8) Total {
    float total = 0;
    int allowed = 0;
  };

  int per_row;
  float* target_scores = nullptr;  // One for each row, from the tile that has its target.
  float2* sums = nullptr;
  float* moments = nullptr;
  int* argmaxes = nullptr;
  Total* totals = nullptr;
  float* allowed_weight = nullptr;  // The sum of the allowed classes' weights, which all rows share.
};

// What `Summarize` leaves of a tile for backward. Such a policy gets each score as log2 of its exponential below its
// row's maximum in the tile, and what it makes of those is stored as `Stored`.
struct KeepNothing {
  static constexpr auto kOutput = gemm::Output::kNone;
  using Stored = gpu::Float16;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& /*tile*/, Accumulator& /*logs*/, const OwnRow& /*own*/) const {}
};

// A thread carries the summary of its `OwnRow` along the chain. One is all that its registers have room for.
template <class Keep>
struct Summarize {
  static constexpr auto kOutput = Keep::kOutput;
  using Carry = Summary;

  Columns columns;
  int first_token;
  const TokenSlopes* rows;
  ChainSummaries chains;
  softmax::ClassWeights class_weights;
  Keep keep;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& scores, Summary& running) const {
    columns.make_scores(tile, scores);
    const auto [own, row] = summarize(tile, scores);
    if (tile.opens_chain) running = {};
    // A folded row goes on past the last tile.
    if (tile.col < columns.count) running.merge(own, row.map);
    if (tile.closes_chain && row.index >= 0 && tile.chain < chains.per_row)
      chains.store(row.index, tile.chain, running);
  }

  struct OfTile {
    Summary summary;
    OwnRow row;
  };

  template <class Accumulator>
  ARCWELD_DEVICE OfTile summarize(const Tile& tile, Accumulator& scores) const {
    const int row = tile.row + Accumulator::row(own_row());
    const bool owns_row = own_row() < Accumulator::kOwnRows && row < tile.row_end;
    const int target = owns_row ? rows[row].target : -1;
    const ScoreMap map{.log2_factor = owns_row ? rows[row].log2_factor : 1};

    Summary own;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) take_target(tile, scores, r, from_owner(target, r));
    own.max = reduce_rows(scores, kLowest, Max{}, [](float max, float score, int /*c*/) { return fmaxf(max, score); });
    if (chains.argmaxes != nullptr) own.argmax = find_argmax(tile, scores, own.max);
    if (chains.allowed_weight != nullptr) {
      own.total = sum_by_class(tile, scores);
    } else if (chains.totals != nullptr) {
      own.total = reduce_rows(scores, 0.0F, Plus{}, [](float total, float score, int /*c*/) {
        return total + (score == -kInfinity ? 0 : score);
      });
    }
    if (chains.totals != nullptr) {
      own.allowed = reduce_rows(
          scores, 0, Plus{}, [](int count, float score, int /*c*/) { return count + (score == -kInfinity ? 0 : 1); });
    }

    subtract_maxima(scores, own.max, map);
    if (chains.moments != nullptr) {
      sum_exponentials<true>(scores, own);
    } else {
      sum_exponentials<false>(scores, own);
    }
    const OwnRow place{owns_row ? row : -1, own.max, map};
    keep(tile, scores, place);
    return {own, place};
  }

 private:
  using Plus = std::plus<>;
  using Max = gpu::Max;
  using Min = gpu::Min;

  // A row's target is in one tile of hundreds, so the search is behind a branch. It leaves the target banned.
  template <class Accumulator>
  ARCWELD_DEVICE void take_target(const Tile& tile, Accumulator& scores, int r, int target) const {
    const int step = target - tile.col - Accumulator::first_col();
    if (!Accumulator::has_step(step)) return;
    chains.target_scores[tile.row + Accumulator::row(r)] = scores.pick(r, step);
    scores.put(r, step, -kInfinity);
  }

  template <class Accumulator>
  ARCWELD_DEVICE float sum_by_class(const Tile& tile, Accumulator& scores) const {
    const ColumnValues<Accumulator> weights(tile, [&](int col) { return class_weights[first_token + col]; });
    float parts[Accumulator::kOwnRows] = {};
#pragma unroll
    for (int c = 0; c < Accumulator::kOwnCols; ++c) {
      const float weight = weights[c];
#pragma unroll
      for (int r = 0; r < Accumulator::kOwnRows; ++r) {
        if (scores.at(r, c) != -kInfinity) parts[r] = fmaf(weight, scores.at(r, c), parts[r]);
      }
    }
    float total = 0;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) deliver(parts[r], r, Plus{}, total);
    return total;
  }

  template <class Accumulator>
  ARCWELD_DEVICE int find_argmax(const Tile& tile, Accumulator& scores, float own_max) const {
    int col = Accumulator::kCols;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const float max = from_owner(own_max, r);
      int step = Accumulator::kCols;
#pragma unroll
      for (int c = Accumulator::kOwnCols - 1; c >= 0; --c)
        step = scores.at(r, c) == max ? Accumulator::col_step(c) : step;
      deliver(step + Accumulator::first_col(), r, Min{}, col);
    }
    return col < Accumulator::kCols ? first_token + tile.col + col : softmax::kNoColumn;
  }

  template <class Accumulator>
  ARCWELD_DEVICE static void subtract_maxima(Accumulator& scores, float own_max, const ScoreMap& own_map) {
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const float max = from_owner(own_max, r);
      const ScoreMap map{.log2_factor = from_owner(own_map.log2_factor, r)};
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) scores.at(r, c) = map.log2_below(scores.at(r, c), max);
    }
  }

  template <bool kMoment, class Accumulator>
  ARCWELD_DEVICE static void sum_exponentials(Accumulator& logs, Summary& own) {
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      float sum = 0;
      float moment = 0;
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) {
        const float exponential = fast_exp2(logs.at(r, c));
        sum += exponential;
        if constexpr (kMoment) moment = fmaf(exponential, softmax::finite_log(logs.at(r, c)), moment);
      }
      deliver(sum, r, Plus{}, own.sum);
      if constexpr (kMoment) deliver(moment, r, Plus{}, own.moment);
    }
  }
};

}  // namespace arcweld::head
