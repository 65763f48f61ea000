// The dense product that also leaves listed ids' scores, the likeliest tokens and the tails, for both CUDA back ends.
// Its tiles, chains and sums are the plain product's, and so are the bits of the results that they share.
#pragma once

#include "head/forward_gpu.cuh"
#include "head/stats/candidates.cuh"
#include "head/stats/inspection.h"
#include "head/stats/tails.cuh"

namespace arcweld::head {

// Copies the scores of each row's ids from a tile to its record.
struct PickIds {
  SortedLists ids;  // Their sizes are null if there are none.
  const int* token_of_row;
  Records records;

  // A row's owner finds its ids in the tile, and the lane that has an id's column writes it.
  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& tile, Fragment& scores, int first_id) const {
    const int row = tile.row + Fragment::row(own_row());
    int own_token = 0;
    int own_first = 0;
    int own_end = 0;
    if (own_row() < Fragment::kOwnRows && row < tile.row_end) {
      own_token = token_of_row[row];
      const SortedList list = ids[own_token];
      own_end = own_first = list.lower_bound(first_id);
      while (own_end < list.size && list.entries[own_end].id < first_id + Fragment::kCols) ++own_end;
    }
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      __syncwarp();
      const int token = from_owner(own_token, r);
      const int end = from_owner(own_end, r);
#pragma unroll 1
      for (int index = from_owner(own_first, r); index < end; ++index) {
        const Listed entry = *ids.entries.at(token, index);
        const int step = entry.id - first_id - Fragment::first_col();
        if (Fragment::has_step(step)) records.scores(token)[entry.slot] = scores.pick(r, step);
      }
    }
    __syncwarp();
  }
};

// It has no registers to carry anything along a chain, so the owner of a row adds to the chain's sums in memory.
template <class Keep>
struct Inspect {
  static constexpr bool kStoresTile = Keep::kStoresTile;
  using Carry = gemm::NoCarry;

  Summarize<Keep> plain;
  ChainTails tails;
  PickIds pick;
  Candidates candidates;

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& tile, Fragment& scores, Carry& /*carry*/) const {
    plain.columns.make_scores(tile, scores);
    if (pick.ids.sizes != nullptr) pick(tile, scores, plain.first_token + tile.col);
    if (candidates.k > 0) candidates.sift(tile, scores, plain.columns.count, plain.first_token, 1);
    const auto [own, row] = plain.summarize(tile, scores);
    Tail tail = tails.of_tile(scores, own, row.index >= 0);
    // A folded row goes on past the last tile.
    if (row.index < 0 || tile.col >= plain.columns.count) return;
    Summary running = tile.opens_chain ? Summary{} : plain.chains.load(row.index, tile.chain);
    Tail& chain = *tails.tails.at(row.index, tile.chain);
    if (!tile.opens_chain) tail.merge(chain, row.map);
    chain = tail;
    running.merge(own, row.map);
    plain.chains.store(row.index, tile.chain, running);
  }
};

template <class Kernels, class T>
class Inspection {
 public:
  Inspection(const FullForward& pass, Arena& arena)
      : pass_(pass),
        dense_(pass.summarizing()),
        scores_(dense_, arena),
        tails_{Matrix<Tail>::take(arena, dense_.problem.tokens, scores_.chains_per_row()), pass.collision != nullptr},
        candidates_(dense_.problem.tokens, pass.lists.top_k(), arena) {}

  template <class Keep>
  void run(const gpu::Stream& stream, const Keep& keep) const {
    const LiveTokens& live = scores_.live();
    const PickIds pick{pass_.picks_ids() ? pass_.sorted : SortedLists{}, live.token_of_row, pass_.records};
    scores_.pack(stream);
    if (candidates_.k > 0) find_thresholds(stream);
    scores_.template multiply<typename Keep::Stored>(stream, live.extent(),
                                                     Inspect<Keep>{scores_.summarize(keep), tails_, pick, candidates_});
    scores_.finish(stream);
    tails_.finish(stream, live, scores_.rows(), pass_.records);
    if (candidates_.k > 0) candidates_.close(stream, live, pass_.records);
  }

 private:
  using Loop = Kernels::ScoreLoop;
  using Scheduler = Kernels::ScoreScheduler;

  // A threshold holds only for the very bits of the dense product, so the samples go through its loop.
  void find_thresholds(const gpu::Stream& stream) const {
    using gemm::Major;
    const Problem& problem = dense_.problem;
    const LiveTokens& live = scores_.live();
    candidates_.open(stream, live);
    for (int step = candidates_.widest_stride(problem.vocab); step > 1; step /= candidates_.stride) {
      Matrix<const T> sample = weight_matrix<T>(problem);
      sample.rows = ceil_div(sample.rows, step);
      sample.row_stride *= step;
      Columns columns = Columns::of(problem, problem.asked.map, 0, sample.rows);
      columns.bias_stride *= step;
      Loop::launch(stream, live.job_claims,
                   gemm::Product<T, Major::kDepth, Major::kDepth>{scores_.hidden(), sample, {}, problem.allows_tf32},
                   Scheduler(live.extent(), sample.rows, {problem.width}),
                   SiftSample{columns, problem.first_token, step, candidates_});
      candidates_.narrow(stream, live);
    }
  }

  const FullForward& pass_;
  Forward dense_;
  ScorePass<Loop, Scheduler, T> scores_;
  ChainTails tails_;
  Candidates candidates_;
};

template <class Kernels>
void inspect(const FullForward& pass, Arena& arena, const Site& site) {
  Kernels::with_type(pass.dense.problem.hidden.dtype, [&]<class T>(T) {
    const Inspection<Kernels, T> inspection(pass, arena);
    if (arena.is_measuring()) return;
    const Kept& kept = pass.dense.kept;
    if (kept.form == Kept::Form::kNothing) return inspection.run(gpu::Stream(site), KeepNothing{});
    inspection.run(gpu::Stream(site), KeepLogs<T>{kept.notes});
  });
}

}  // namespace arcweld::head
