// The dense product that also leaves listed ids' scores, the likeliest tokens and the tails, for both CUDA back ends.
// Its tiles, chains and sums are the plain product's, and so are the bits of the results that they share.
#pragma once

#include "head/forward_gpu.cuh"
#include "head/stats/candidates.cuh"
#include "head/stats/inspection.h"
#include "head/stats/pick_ids.cuh"
#include "head/stats/tails.cuh"

namespace arcweld::head {

// It has no registers to carry anything along a chain, so the owner of a row adds to the chain's sums in memory.
template <class Keep>
struct Inspect {
  static constexpr auto kOutput = Keep::kOutput;
  using Carry = gemm::NoCarry;

  Summarize<Keep> plain;
  ChainTails tails;
  PickIds pick;
  Candidates candidates;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& scores, Carry& /*carry*/) const {
    plain.columns.make_scores(tile, scores);
    if (pick.is_wanted()) pick(tile, scores);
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
        pick_(pass, scores_.live(), Mainloop::kTileN, arena),
        candidates_(dense_.problem.tokens, pass.lists.top_k(), arena) {}

  template <class Keep>
  void run(const gpu::Stream& stream, const Keep& keep) const {
    const LiveTokens& live = scores_.live();
    scores_.pack(stream);
    if (pick_.is_wanted()) pick_.index(stream, live);
    if (candidates_.k > 0) find_thresholds(stream);
    scores_.template multiply<typename Keep::Stored>(
        stream, live.extent(), Inspect<Keep>{scores_.summarize(keep), tails_, pick_, candidates_});
    scores_.finish(stream);
    tails_.finish(stream, live, scores_.rows(), pass_.records);
    if (candidates_.k > 0) candidates_.close(stream, live, pass_.records);
  }

 private:
  using Mainloop = Kernels::ScoreMainloop;
  using Scheduler = Kernels::ScoreScheduler;

  // A threshold holds only for the very bits of the dense product, so the samples go through its loop.
  void find_thresholds(const gpu::Stream& stream) const {
    using gemm::Major;
    const Problem& problem = dense_.problem;
    const LiveTokens& live = scores_.live();
    const int widest = candidates_.widest_stride(problem.vocab);
    candidates_.open(stream, live, widest > 1 ? ceil_div(problem.vocab, widest) : 0);
    for (int step = widest; step > 1; step /= candidates_.stride) {
      Matrix<const T> sample = weight_matrix<T>(problem);
      sample.rows = ceil_div(sample.rows, step);
      sample.row_stride *= step;
      Columns columns = Columns::of(problem, problem.asked.map, 0, sample.rows);
      columns.bias_stride *= step;
      Mainloop::launch(stream, live.job_claims,
                       gemm::Gemm<T, Major::kK, Major::kK>{scores_.hidden(), sample, {}, problem.allows_tf32},
                       Scheduler(live.extent(), sample.rows, {problem.width}),
                       SiftSample{columns, problem.first_token, step, candidates_, step == widest});
      candidates_.narrow(stream, live);
    }
  }

  const FullForward& pass_;
  Forward dense_;
  ScorePass<Mainloop, Scheduler, T> scores_;
  ChainTails tails_;
  PickIds pick_;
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
