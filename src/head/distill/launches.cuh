// Distillation's launches, for both CUDA back ends. `Mainloop` is a dual mainloop.
#pragma once

#include "gemm/dual_problem.cuh"
#include "gemm/schedulers/tile_scheduler.cuh"
#include "head/distill/epilogues.cuh"
#include "head/distill/tokens.cuh"

namespace arcweld::head::distill {

// One head, with its live tokens' hidden states.
struct Side {
  // Without `is_needed` it has no room for them.
  Side(const Operands& head, const ScoreMap& map, Arena& arena, bool is_needed)
      : head(head), map(map), hidden(is_needed ? head : Operands{}, arena) {}

  void pack(const gpu::Stream& stream, const LiveTokens& live) const { hidden.pack(stream, head.hidden, live); }

  [[nodiscard]] Columns columns(int first, int count) const { return Columns::of(head, map, first, count); }

  [[nodiscard]] gemm::DualGemm::Side operands(int first, int count) const {
    gemm::DualGemm::Side side;
    gpu::with_float_type(head.hidden.dtype, [&, dtype = head.hidden.dtype]<class T>(T) {
      side = {{hidden.matrix<T>(), dtype}, {weight_matrix<T>(head).row_range(first, count), dtype}, head.allows_tf32};
    });
    return side;
  }

  const Operands& head;
  ScoreMap map;
  PackedHidden hidden;
};

// Both sides' hidden states share L2.
inline gemm::Extent joint_k(const Problem& problem) {
  return {static_cast<int>(std::min(int64_t{problem.student.width} + problem.teacher.width, kMaxSize))};
}

// Cuts each row into chains that depend on V alone. So a token's result doesn't depend on the rest of the batch.
template <class Mainloop>
struct ChainScheduler : gemm::TileScheduler<Mainloop> {
  ChainScheduler(const Problem& problem, const LiveTokens& live)
      : gemm::TileScheduler<Mainloop>(live.extent(), problem.student.vocab, joint_k(problem), kMostChains) {}

  [[nodiscard]] int chain_cols() const { return this->run_tiles_ * Mainloop::kTileN; }
};

template <class Mainloop>
void run_gpu(const Forward& pass, Arena& arena, const Site& site) {
  const Problem& problem = pass.problem;
  const Objective& objective = problem.objective;
  const int vocab = problem.student.vocab;
  const bool sweeps = pass.compares() || pass.mixes();
  const Kept kept(problem, pass.kept);
  LiveTokens live(sweeps ? problem.student.tokens : 0, arena);
  auto* const unused = arena.take<std::byte>(live.capacity);
  const Side student(problem.student, objective.student, arena, pass.multiplies());
  const Side teacher(problem.teacher, objective.teacher, arena, pass.multiplies());
  const ChainScheduler<Mainloop> tiles(problem, live);
  const auto summaries = Matrix<Summary>::take(arena, live.capacity, tiles.chains_per_row());
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  if (kept.exists()) live.row_of_token = kept.row_of_token;
  if (sweeps) number_unmasked(stream, pass, live, unused);
  student.pack(stream, live);
  teacher.pack(stream, live);

  const Side& first = objective.teacher_weighs() ? teacher : student;
  const Side& second = objective.teacher_weighs() ? student : teacher;
  const gemm::DualGemm product{{first.operands(0, vocab), second.operands(0, vocab)}};
  if (pass.compares()) {
    Mainloop::launch(stream, live.job_claims, product, tiles,
                     Compare{first.columns(0, vocab), second.columns(0, vocab), pass.detail(), summaries, kept});
    merge_chains(stream, pass.results, live, summaries);
  }
  if (pass.merges_summaries()) merge_ranks<Summary>(stream, pass.results);
  if (pass.mixes()) {
    // In the summaries' place.
    const Matrix<MixtureSums> sums{reinterpret_cast<MixtureSums*>(summaries.data), summaries.rows, summaries.cols,
                                   summaries.cols};
    if (kept.exists()) {
      mix_kept(stream, pass, live, tiles.chain_cols(), sums);
    } else {
      Mainloop::launch(stream, live.job_claims, product, tiles,
                       Mix{student.columns(0, vocab), teacher.columns(0, vocab), objective, kept.is_packed,
                           pass.results.saved, live.token_of_row, sums});
    }
    merge_chains(stream, pass.results, live, sums);
  }
  if (pass.merges_mixtures()) merge_ranks<MixtureSums>(stream, pass.results);
  if (pass.ends_in_sum()) {
    softmax::reduce_losses(stream, problem.reducer, pass.partials, pass.results.loss, pass.reduced_loss, nullptr);
  }
}

template <class Mainloop, class Kernels>
void run_gpu(const Backward& pass, Arena& arena, const Site& site) {
  const Problem& problem = pass.problem;
  const Objective& objective = problem.objective;
  const bool recomputes = !pass.kept.exist();
  LiveTokens live(problem.student.tokens, arena);
  auto* const slopes = arena.take<Slopes>(live.capacity);
  const Side student(problem.student, objective.student, arena, recomputes || pass.gradients.weight.is_wanted());
  const Side teacher(problem.teacher, objective.teacher, arena, recomputes);
  const GradientProducts<Kernels> products(problem.student, pass.gradients, live, arena);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  if (problem.reducer.reduces())
    softmax::find_weight(stream, problem.reducer, pass.partials, pass.upstream.loss_weight);
  number_reached(stream, pass, live, slopes);
  student.pack(stream, live);
  teacher.pack(stream, live);
  products.run(stream, student.hidden, [&](const Slab& slab) {
    if (!recomputes) return restore_dz(stream, pass, live, slopes, slab);
    const auto [first, cols, dz, pitch, bias_terms] = slab;
    stream.zero(bias_terms.data, sizeof(float) * bias_terms.rows * bias_terms.row_stride);
    Mainloop::launch(stream, live.job_claims,
                     {{student.operands(first, cols), teacher.operands(first, cols)},
                      {slab.matrix<void>(live.capacity), problem.student.hidden.dtype}},
                     gemm::TileScheduler<Mainloop>(live.extent(), cols, joint_k(problem)),
                     MakeDz{student.columns(first, cols), teacher.columns(first, cols), objective,
                            pass.upstream.entropy.data != nullptr, slopes, live.summary, bias_terms});
  });
}

}  // namespace arcweld::head::distill
