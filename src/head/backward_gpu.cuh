// Backward's launches, for both CUDA back ends. They differ in where dz comes from.
#pragma once

#include "gemm/problems.cuh"
#include "head/kept_exponentials.cuh"
#include "head/kept_logs.cuh"
#include "head/listed_dz.cuh"
#include "head/make_dz.cuh"
#include "head/token_rows.cuh"

namespace arcweld::head {

// The tokens that backward multiplies, with their slopes.
struct BackwardRows {
  BackwardRows(const Backward& pass, Arena& arena)
      : live(pass.problem.tokens, arena),
        slopes(arena.take<TokenSlopes>(pass.problem.tokens)),
        hidden(pass.problem, arena) {}

  void pack(const gpu::Stream& stream, const Backward& pass) const {
    const Sum& sum = pass.sum;
    if (sum.reducer.reduces()) softmax::find_weight(stream, sum.reducer, sum.partials, sum.result);
    number_targets(stream, pass, live, slopes);
    if (pass.kept.form == Kept::Form::kNothing || pass.gradients.weight.is_wanted()) {
      hidden.pack(stream, pass.problem.hidden, live);
    }
  }

  LiveTokens live;
  TokenSlopes* slopes;
  PackedHidden hidden;
};

template <class Kernels>
void recompute_dz(const gpu::Stream& stream, const Backward& pass, const BackwardRows& rows, const Slab& slab) {
  using gemm::Major;
  const Problem& problem = pass.problem;
  const LiveTokens& live = rows.live;
  Kernels::with_type(problem.hidden.dtype, [&]<class T>(T) {
    const Matrix<const T> weight = weight_matrix<T>(problem).row_range(slab.first, slab.cols);
    Kernels::ScoreMainloop::launch(
        stream, live.job_claims,
        gemm::Gemm<T, Major::kK, Major::kK>{rows.hidden.matrix<T>(), weight, slab.matrix<T>(problem.tokens),
                                            problem.allows_tf32},
        typename Kernels::ScoreScheduler(live.extent(), slab.cols, {problem.width}),
        MakeDz{Columns::of(problem, problem.asked.map, slab.first, slab.cols), pass.is_plain(),
               pass.column_weights(slab.first), rows.slopes, live.summary, slab.bias_terms});
  });
}

template <class Kernels>
void multiply_exponentials(const Backward& pass, Arena& arena, const Site& site) {
  using Products = GradientProducts<Kernels>;
  const Problem& problem = pass.problem;
  BackwardRows rows(pass, arena);
  const Products products(problem, pass.gradients, rows.live, arena, problem.vocab, typename Products::WithoutRoom{});
  auto* factors = arena.take<float>(problem.tokens);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  const auto exponentials = pass.kept.logits<gpu::BFloat16>();
  rows.pack(stream, pass);
  apply_row_factors(stream, pass, rows.live, rows.slopes, rows.hidden, factors);
  const auto point_at_kept = [&](Slab& slab) {
    slab.dz = exponentials.at(0, slab.first);
    slab.pitch = exponentials.cols;
  };
  products.run(stream, rows.hidden, point_at_kept, factors);
}

template <class Kernels>
void run_gpu(const Backward& pass, Arena& arena, const Site& site) {
  if (pass.kept.form == Kept::Form::kExponentials) return multiply_exponentials<Kernels>(pass, arena, site);
  BackwardRows rows(pass, arena);
  const GradientProducts<Kernels> products(pass.problem, pass.gradients, rows.live, arena);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  rows.pack(stream, pass);
  products.run(stream, rows.hidden, [&](const Slab& slab) {
    if (pass.kept.form == Kept::Form::kLogs) {
      restore_dz(stream, pass, rows.live, rows.slopes, slab);
    } else {
      recompute_dz<Kernels>(stream, pass, rows, slab);
    }
    if (pass.listed.is_given()) write_terms(stream, pass, rows.live, slab);
  });
}

}  // namespace arcweld::head
