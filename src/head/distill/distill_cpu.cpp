// Distillation on the CPU: two walks in step, one over each head.
#include <algorithm>
#include <array>

#include "head/distill/pass.h"
#include "head/gradient_products_cpu.h"

namespace arcweld::head::distill {
namespace {

constexpr int kLanes = 16;
static_assert(kBlockCols % kLanes == 0);

ARCWELD_INLINE float max_of(const float* scores, int count) {
  float max = kLowest;
#pragma omp simd reduction(max : max)
  for (int i = 0; i < count; ++i) max = scores[i] > max ? scores[i] : max;
  return max;
}

// Both rows have room to be padded to whole lanes.
ARCWELD_VECTORIZED Summary compare_row(const Objective& objective, float* student, float* teacher, int count) {
  float* const first = objective.teacher_weighs() ? teacher : student;
  float* const second = objective.teacher_weighs() ? student : teacher;
  const ScoreMap first_map{.log2_factor = objective.factors().first};
  const ScoreMap second_map{.log2_factor = objective.factors().second};
  const float first_max = max_of(first, count);
  const float second_max = max_of(second, count);
  const int padded = round_up(count, kLanes);
  for (float* row : {first, second}) std::fill(row + count, row + padded, -kInfinity);
  Summary summary;
  // By the kind alone, since the compiler may round each copy in its own way.
  with_detail(objective.detail(true), [&]<Detail kDetail>() {
    RunSums<kDetail, kLanes> sums;
    for (int start = 0; start < padded; start += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const int i = start + lane;
        sums.add(first_map.log2_below(first[i], first_max), second_map.log2_below(second[i], second_max), lane);
      }
    }
    summary = sums.summary(first_max, second_max, padded);
  });
  return summary;
}

ARCWELD_VECTORIZED MixtureSums mix_row(const Objective objective, const Row row, const float* student,
                                       const float* teacher, int count) {
  std::array<MixtureSums, kBlockCols> columns{};
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    columns[i].add(objective.mixture, objective.column(row, student[i], teacher[i]));
  }
  for (int half = kBlockCols / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) columns[i].merge(columns[half + i]);
  }
  return columns[0];
}

// Turns the teacher's scores into dz.
ARCWELD_VECTORIZED void make_dz(const Objective objective, const Slopes slopes, const float* student, float* teacher,
                                int count) {
  objective.differentiate(slopes, slopes.on_entropy != 0, [&](const auto& change) {
#pragma omp simd
    for (int i = 0; i < count; ++i)
      teacher[i] = change(objective.column(slopes.row, student[i], teacher[i]), teacher[i]);
  });
}

// Blocks of both sides' scores, from their products or from what forward kept.
class PairedWalk {
 public:
  PairedWalk(const Problem& problem, const KeptBuffers& kept, Arena& arena, const Context& context)
      : problem_(problem),
        kept_(kept),
        student_(problem.student, problem.objective.student, arena, context),
        teacher_(problem.teacher, problem.objective.teacher, arena, context),
        student_scratch_(arena, student_.threads()),
        teacher_scratch_(arena, student_.threads()) {}

  [[nodiscard]] SlabWalk& student() { return student_; }

  template <class IsWanted>
  void load_tokens(const IsWanted& is_wanted) {
    const auto is_live = [&](int token) { return problem_.reducer.live[token]; };
    student_.load_tokens(is_live, is_wanted);
    teacher_.load_tokens(is_live, is_wanted);
  }

  // Calls `visit(slot, col, student, teacher, count)` in parallel, for each block's part of each row of the student's
  // slab. Scores that aren't read from what is kept are added to it, if there is room.
  template <class Visit>
  void for_each_run(int first_col, bool may_read_kept, const Visit& visit) {
    const bool reads_kept = may_read_kept && kept_.exist();
    if (!reads_kept) teacher_.load_slab(first_col);
    student_.for_each_block(student_.live(), student_.weight().rows, [&](const Block& block, int thread) {
      const Matrix<float> scores[] = {student_scratch_.of(block, thread), teacher_scratch_.of(block, thread)};
      if (!reads_kept) {
        student_.compute_scores(block, scores[0]);
        teacher_.compute_scores(block, scores[1]);
      }
      for (int row = 0; row < block.rows; ++row) {
        const int slot = block.row + row;
        for (int side = 0; side < 2 && kept_.exist(); ++side) {
          float* kept = kept_row(student_.token(slot), side) + first_col + block.col;
          std::copy_n(reads_kept ? kept : scores[side].at(row), block.cols, reads_kept ? scores[side].at(row) : kept);
        }
        visit(slot, block.col, scores[0].at(row), scores[1].at(row), block.cols);
      }
    });
  }

 private:
  [[nodiscard]] float* kept_row(int64_t token, int side) const {
    return static_cast<float*>(kept_.logits) + (2 * token + side) * kept_.groups * KeptBuffers::kGroup;
  }

  const Problem& problem_;
  KeptBuffers kept_;
  SlabWalk student_;
  SlabWalk teacher_;
  BlockScratch student_scratch_;
  BlockScratch teacher_scratch_;
};

// One for each block across a slab, so that tasks share none.
template <class Sums>
using Parts = std::array<Sums, kSlabCols / kBlockCols>;

// Concludes every token from `sum(token, student, teacher, count)` over its runs of columns.
template <class Sums, class Sum>
void sweep(const Forward& pass, PairedWalk& walk, Parts<Sums>* parts, const Sum& sum) {
  const Objective& objective = pass.problem.objective;
  const int tokens = pass.problem.student.tokens;
  std::fill_n(parts, tokens, Parts<Sums>{});
  walk.student().for_each_slab([&](int first_col) {
    constexpr bool kIsSecondSweep = std::is_same_v<Sums, MixtureSums>;
    walk.for_each_run(first_col, kIsSecondSweep, [&](int slot, int col, float* student, float* teacher, int count) {
      const int token = walk.student().token(slot);
      objective.merge(parts[token][col / kBlockCols], sum(token, student, teacher, count));
    });
  });
  walk.student().for_each_row(tokens, [&](int token) {
    Sums total;
    for (const Sums& part : parts[token]) objective.merge(total, part);
    pass.results.conclude(token, total);
  });
}

template <class Sums>
void merge_ranks(const Forward& pass) {
  for (int token = 0; token < pass.problem.student.tokens; ++token) pass.results.merge_ranks<Sums>(token);
}

}  // namespace

void run_cpu(const Forward& pass, Arena& arena, const Context& context) {
  const Problem& problem = pass.problem;
  const Objective& objective = problem.objective;
  PairedWalk walk(problem, pass.kept, arena, context);
  auto* summaries = arena.take<Parts<Summary>>(problem.student.tokens);
  auto* mixtures = arena.take<Parts<MixtureSums>>(pass.mixes() ? problem.student.tokens : 0);
  if (arena.is_measuring()) return;

  if (pass.compares() || pass.mixes()) walk.load_tokens([](int /*token*/) { return true; });
  if (pass.compares()) {
    sweep(pass, walk, summaries, [&](int /*token*/, float* student, float* teacher, int count) {
      return compare_row(objective, student, teacher, count);
    });
  }
  if (pass.merges_summaries()) merge_ranks<Summary>(pass);
  if (pass.mixes()) {
    sweep(pass, walk, mixtures, [&](int token, const float* student, const float* teacher, int count) {
      return mix_row(objective, pass.results.saved[token], student, teacher, count);
    });
  }
  if (pass.merges_mixtures()) merge_ranks<MixtureSums>(pass);
  if (pass.ends_in_sum()) softmax::reduce_losses(problem.reducer, pass.results.loss, pass.reduced_loss, nullptr);
}

void run_cpu(const Backward& pass, Arena& arena, const Context& context) {
  const Problem& problem = pass.problem;
  PairedWalk walk(problem, pass.kept, arena, context);
  const CpuGradientProducts products(problem.student, pass.gradients, walk.student(), arena);
  if (arena.is_measuring()) return;

  if (problem.reducer.reduces()) *pass.upstream.loss_weight = softmax::find_weight(problem.reducer);
  const auto slopes_of = [&](int token) { return pass.upstream.slopes(token, problem.reducer.live); };
  walk.load_tokens([&](int token) { return !slopes_of(token).are_zero(); });
  products.run([&](const Matrix<float>& dz, int first_col) {
    walk.for_each_run(first_col, true, [&](int slot, int col, const float* student, float* teacher, int count) {
      make_dz(problem.objective, slopes_of(walk.student().token(slot)), student, teacher, count);
      std::copy_n(teacher, count, dz.at(slot, col));
    });
  });
}

}  // namespace arcweld::head::distill
