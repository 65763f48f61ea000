// The statistics and the cross-entropy on the CPU.
#include <algorithm>
#include <utility>

#include "head/gradient_products_cpu.h"
#include "head/head.h"

namespace arcweld::head {
namespace {

// Gives `count` if there is none.
ARCWELD_INLINE int find(const float* scores, int count, float score) {
  int first = count;
#pragma omp simd reduction(min : first)
  for (int i = 0; i < count; ++i) first = std::min(first, scores[i] == score ? i : count);
  return first;
}

// The caller has taken the target out.
ARCWELD_VECTORIZED Summary summarize(const float* scores, int count, int first_token, const Results& results,
                                     const ScoreMap map) {
  float max = kLowest;
#pragma omp simd reduction(max : max)
  for (int i = 0; i < count; ++i) max = scores[i] > max ? scores[i] : max;
  float sum = 0;
  float moment = 0;
#pragma omp simd reduction(+ : sum, moment)
  for (int i = 0; i < count; ++i) {
    const float log = map.log2_below(scores[i], max);
    const float exponential = fast_exp2(log);
    sum += exponential;
    moment += exponential * softmax::finite_log(log);
  }
  const int first_max = results.needs_argmax() ? find(scores, count, max) : count;
  float total = 0;
  int allowed = 0;
  float weight = 0;
  if (results.objective.weighs_columns()) {
    for (int i = 0; i < count; ++i) {
      if (scores[i] == -kInfinity) continue;
      const float own = results.objective.class_weights[first_token + i];
      total += softmax::weighed(own, scores[i]);
      ++allowed;
      weight += own;
    }
  } else if (results.needs_total()) {
#pragma omp simd reduction(+ : total, allowed)
    for (int i = 0; i < count; ++i) {
      const bool is_allowed = scores[i] != -kInfinity;
      total += is_allowed ? scores[i] : 0;
      allowed += static_cast<int>(is_allowed);
    }
  }
  const int argmax = first_max < count ? first_token + first_max : softmax::kNoColumn;
  return {max, sum, moment, argmax, total, allowed, -kInfinity, weight};
}

// Turns scores into dz. The row, and any `class_weights`, start at the weight's row `first_col`.
ARCWELD_VECTORIZED void make_dz(float* row, int count, int first_col, const TokenSlopes token, const ScoreMap map,
                                const softmax::ClassWeights class_weights) {
  const auto slopes_at = [&](int i) { return token.slopes.for_class(class_weights.are_given ? class_weights[i] : 1); };
  const int target = token.target - first_col;
  const bool has_target = target >= 0 && target < count;
  const float target_dz = has_target ? slopes_at(target).at_target(row[target], token.normalizer, map) : 0;
  if (class_weights.are_given) {
    for (int i = 0; i < count; ++i) row[i] = slopes_at(i).at(row[i], token.normalizer, map);
  } else {
    for (int i = 0; i < count; ++i) row[i] = token.slopes.at(row[i], token.normalizer, map);
  }
  if (has_target) row[target] = target_dz;
}

auto has_target(const Problem& problem) {
  return [&problem](int token) { return problem.asked[token].target >= 0; };
}

// Those of a block of dz that `ListedDz` has.
void write_terms(const ListedDz& listed, int token, int first_col, int count, float* dz) {
  const Term* first = listed.terms.at(token);
  const Term* end = first + listed.rows[token].terms;
  for (const Term* term = std::lower_bound(first, end, Term{0, first_col});
       term < end && term->index < first_col + count; ++term) {
    dz[term->index - first_col] = term->dz;
  }
}

}  // namespace

void summarize_tokens(const Forward& pass, Arena& arena, const Context& context,
                      const std::function<void(const ScoreRun&)>& inspect) {
  // One for each block across a slab, so that tasks share none.
  using Parts = std::array<Summary, kSlabCols / kBlockCols>;

  const Problem& problem = pass.problem;
  SlabWalk walk(problem, problem.asked.map, arena, context);
  const BlockScratch scratch(arena, walk.threads());
  auto* parts = arena.take<Parts>(problem.tokens);
  if (arena.is_measuring()) return;

  walk.load_tokens(has_target(problem), [](int /*token*/) { return true; });
  std::fill_n(parts, problem.tokens, Parts{});
  walk.for_each_slab([&](int first_col) {
    walk.for_each_block(walk.live(), walk.weight().rows, [&](const Block& block, int thread) {
      const Matrix<float> scores = scratch.of(block, thread);
      const int first_token = problem.first_token + first_col + block.col;
      walk.compute_scores(block, scores);
      for (int row = 0; row < block.rows; ++row) {
        const int token = walk.token(block.row + row);
        const auto [target, map] = problem.asked[token];
        if (pass.kept.form == Kept::Form::kScores) {
          std::copy_n(scores.at(row), block.cols, pass.kept.logits<float>().at(token, first_col + block.col));
        }
        if (inspect) inspect({token, block.col / kBlockCols, first_token, scores.at(row), block.cols});
        const int col = target - first_token;
        const float target_score =
            col >= 0 && col < block.cols ? std::exchange(*scores.at(row, col), -kInfinity) : -kInfinity;
        Summary summary = summarize(scores.at(row), block.cols, first_token, pass.results, map);
        summary.target_score = target_score;
        parts[token][block.col / kBlockCols].merge(summary, map);
      }
    });
  });
  walk.for_each_row(problem.tokens, [&](int token) {
    const ScoreMap map = problem.asked[token].map;
    Summary total;
    for (const Summary& part : parts[token]) total.merge(part, map);
    pass.conclude(token, total);
  });
}

void run_cpu(const Forward& pass, Arena& arena, const Context& context) {
  if (!pass.exchange.only_merges()) summarize_tokens(pass, arena, context);
  if (arena.is_measuring()) return;
  if (pass.exchange.only_merges()) {
    for (int token = 0; token < pass.problem.tokens; ++token) pass.merge_ranks(token);
  }
  if (pass.ends_in_sum()) softmax::reduce_losses(pass.sum.reducer, pass.results.loss, pass.sum.result, nullptr);
}

void run_cpu(const Backward& pass, Arena& arena, const Context& context) {
  const Problem& problem = pass.problem;
  SlabWalk walk(problem, problem.asked.map, arena, context);
  const CpuGradientProducts products(problem, pass.gradients, walk, arena);
  if (arena.is_measuring()) return;

  if (pass.sum.reducer.reduces()) *pass.sum.result = softmax::find_weight(pass.sum.reducer);
  const ListedDz& listed = pass.listed;
  walk.load_tokens(has_target(problem), [&](int token) {
    return listed.is_given() ? listed.rows[token].is_reached : pass.upstream.reaches(token);
  });
  const bool is_kept = pass.kept.form == Kept::Form::kScores;
  products.run([&](const Matrix<float>& dz, int first_col) {
    walk.for_each_block(dz.rows, dz.cols, [&](const Block& block, int /*thread*/) {
      const int col = first_col + block.col;
      if (!is_kept) walk.compute_scores(block, block.of(dz));
      for (int slot = block.row; slot < block.row + block.rows; ++slot) {
        const int token = walk.token(slot);
        const softmax::Token asked = problem.asked[token];
        if (is_kept) std::copy_n(pass.kept.logits<float>().at(token, col), block.cols, dz.at(slot, block.col));
        const TokenSlopes slopes = listed.is_given()
                                       ? listed.rows[token].slopes
                                       : pass.upstream.slopes(token, asked, problem.column_of(asked.target));
        make_dz(dz.at(slot, block.col), block.cols, col, slopes, asked.map, pass.column_weights(col));
        if (listed.is_given()) write_terms(listed, token, col, block.cols, dz.at(slot, block.col));
      }
    });
  });
}

}  // namespace arcweld::head
