// Forward's launches, for both CUDA back ends.
//
// Each row's vocabulary is summed in chains that depend on V alone and are merged in a fixed order, so a token's result
// doesn't depend on the rest of the batch.
#pragma once

#include "gemm/problems.cuh"
#include "gemm/schedulers/tile_scheduler.cuh"
#include "head/kept_exponentials.cuh"
#include "head/kept_logs.cuh"
#include "head/reductions.cuh"
#include "head/token_rows.cuh"

namespace arcweld::head {

// The product of the live tokens and the weight, and the merge of its chains.
template <class Mainloop, class Scheduler, class T>
class ScorePass {
 public:
  ScorePass(const Forward& pass, Arena& arena)
      : pass_(pass),
        live_(pass.problem.tokens, arena),
        rows_(arena.take<TokenSlopes>(pass.problem.tokens)),
        hidden_(pass.problem, arena),
        chains_(pass, tiles(live_.extent()).chains_per_row(), arena) {
    if (pass.kept.form == Kept::Form::kNothing) return;
    live_.row_of_token = pass.kept.row_of_token;
    chains_.target_scores = pass.kept.target_scores;
  }

  template <class Keep>
  void run(const gpu::Stream& stream, const Keep& keep) const {
    pack(stream);
    multiply<typename Keep::Stored>(stream, live_.extent(), summarize(keep));
    finish(stream);
  }

  // `rows_to_redo` is a word of device memory.
  void run_keeping_exponentials(const gpu::Stream& stream, int* rows_to_redo) const {
    const auto epilogue = summarize(KeepExponentials{pass_.kept.notes.data, pass_.problem.asked.map.is_capped()});
    pack(stream);
    guess_offsets(stream, pass_, live_, hidden_, rows_to_redo);
    multiply<KeepExponentials::Stored>(stream, live_.extent(), epilogue);
    finish(stream);
    correct_offsets(stream, pass_, live_, rows_to_redo);
    multiply<KeepExponentials::Stored>(stream, {live_.capacity, rows_to_redo}, epilogue);
  }

  // The steps of `run`, for a pass that has an epilogue of its own round `Summarize`.
  void pack(const gpu::Stream& stream) const {
    number_targets(stream, pass_, live_, rows_);
    hidden_.pack(stream, pass_.problem.hidden, live_);
  }

  template <class Keep>
  [[nodiscard]] Summarize<Keep> summarize(const Keep& keep) const {
    const Problem& problem = pass_.problem;
    return {Columns::of(problem, problem.asked.map, 0, problem.vocab),
            problem.first_token,
            rows_,
            chains_,
            pass_.results.objective.class_weights,
            keep};
  }

  template <class Stored, class Epilogue>
  void multiply(const gpu::Stream& stream, gemm::Extent rows, const Epilogue& epilogue) const {
    using gemm::Major;
    Mainloop::launch(
        stream, live_.job_claims,
        gemm::Gemm<T, Major::kK, Major::kK, Stored>{hidden(), weight_matrix<T>(pass_.problem),
                                                    pass_.kept.logits<Stored>(), pass_.problem.allows_tf32},
        tiles(rows), epilogue);
  }

  void finish(const gpu::Stream& stream) const { finish_forward(stream, pass_, live_, rows_, chains_); }

  [[nodiscard]] const LiveTokens& live() const { return live_; }
  [[nodiscard]] const TokenSlopes* rows() const { return rows_; }
  [[nodiscard]] Matrix<const T> hidden() const { return hidden_.matrix<T>(); }
  [[nodiscard]] int chains_per_row() const { return chains_.per_row; }

 private:
  [[nodiscard]] Scheduler tiles(gemm::Extent rows) const {
    return {rows, pass_.problem.vocab, {pass_.problem.width}, ChainSummaries::kMost};
  }

  const Forward& pass_;
  LiveTokens live_;
  TokenSlopes* rows_;
  PackedHidden hidden_;
  ChainSummaries chains_;
};

template <class Kernels, class T>
void summarize(const Forward& pass, Arena& arena, const Site& site) {
  using enum Kept::Form;
  using FewRowsMainloop = Kernels::FewRowsMainloop;
  constexpr int kFewRows = 64;
  if (pass.kept.form == kNothing && pass.problem.tokens <= kFewRows) {
    const ScorePass<FewRowsMainloop, gemm::TileScheduler<FewRowsMainloop>, T> scores(pass, arena);
    if (!arena.is_measuring()) scores.run(gpu::Stream(site), KeepNothing{});
    return;
  }

  const ScorePass<typename Kernels::ScoreMainloop, typename Kernels::ScoreScheduler, T> scores(pass, arena);
  int* rows_to_redo = arena.take<int>(1);
  if (arena.is_measuring()) return;
  const gpu::Stream stream(site);
  if (pass.kept.form == kNothing) scores.run(stream, KeepNothing{});
  if (pass.kept.form == kLogs) scores.run(stream, KeepLogs<T>{pass.kept.notes});
  if constexpr (gpu::kIsBFloat16<T>) {
    if (pass.kept.form == kExponentials) scores.run_keeping_exponentials(stream, rows_to_redo);
  }
}

template <class Kernels>
void run_gpu(const Forward& pass, Arena& arena, const Site& site) {
  if (!pass.exchange.only_merges()) {
    Kernels::with_type(pass.problem.hidden.dtype, [&]<class T>(T) { summarize<Kernels, T>(pass, arena, site); });
  }
  if (arena.is_measuring()) return;
  if (pass.exchange.only_merges()) finish_sharded_forward(gpu::Stream(site), pass);
  if (pass.kept.form == Kept::Form::kExponentials && !pass.exchange.only_summarizes) {
    settle_exponentials(gpu::Stream(site), pass);
  }
}

}  // namespace arcweld::head
