// The head on the CPU, in fp32.
//
// Both passes walk the vocabulary a slab at a time. Within a slab, each task owns one block of a result, and no sum
// crosses tasks: the bits don't depend on the number of threads.
#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "core/cpu.h"
#include "gemm/cpu_product.h"
#include "head/head.h"

namespace arcweld::head {
namespace {

constexpr int kBlockRows = 256;
constexpr int kBlockCols = 256;
constexpr int kSlabCols = 8 * kBlockCols;
// A logit's absolute error is its probability's relative one, so Eigen gets shorter chains than it would choose.
constexpr int kScoreChain = 128;

// Turns products into scores.
ARCWELD_VECTORIZED void make_scores(float* row, const float* bias, int count, const ScoreMap map) {
  for (int i = 0; i < count; ++i) row[i] += bias[i];
  if (!map.is_capped()) return;
  for (int i = 0; i < count; ++i) row[i] = map.cap(row[i]);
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
  int first_max = count;
  if (results.needs_argmax()) {
#pragma omp simd reduction(min : first_max)
    for (int i = 0; i < count; ++i) first_max = std::min(first_max, scores[i] == max ? i : count);
  }
  float total = 0;
  int allowed = 0;
  if (results.needs_total()) {
#pragma omp simd reduction(+ : total, allowed)
    for (int i = 0; i < count; ++i) {
      total += scores[i] == -kInfinity ? 0 : scores[i];
      allowed += scores[i] == -kInfinity ? 0 : 1;
    }
  }
  return {max, sum, moment, first_max < count ? first_token + first_max : softmax::kNoColumn, total, allowed};
}

// Turns scores into dz. The row starts at the weight's row `first_col`.
ARCWELD_VECTORIZED void make_dz(float* row, int count, int first_col, const TokenSlopes token, const ScoreMap map) {
  const int target = token.target - first_col;
  const bool has_target = target >= 0 && target < count;
  const float target_dz = has_target ? token.slopes.at_target(row[target], token.normalizer, map) : 0;
  for (int i = 0; i < count; ++i) row[i] = token.slopes.at(row[i], token.normalizer, map);
  if (has_target) row[target] = target_dz;
}

struct Block {
  int row;
  int rows;
  int col;
  int cols;

  [[nodiscard]] Matrix<float> of(const Matrix<float>& whole) const {
    return whole.row_range(row, rows).col_range(col, cols);
  }
};

// The live tokens and one slab of the head, widened to fp32, and the scores between them.
class SlabWalk {
 public:
  SlabWalk(const Problem& problem, Arena& arena, const Context& context)
      : problem_(problem),
        threads_(cpu::thread_count(context)),
        slab_cols_(std::min(kSlabCols, problem.vocab)),
        hidden_(Matrix<float>::take(arena, room_for(problem.tokens), problem.width)),
        widened_(Matrix<float>::take(arena, slab_cols_, problem.width)),
        bias_(arena.take<float>(slab_cols_)) {}

  // The rows that `compute_scores` may touch for so many tokens.
  static int room_for(int tokens) { return tokens + cpu::rows_in_whole_panels(0); }

  // Leaves out ignored tokens, and those that `is_wanted` refuses.
  template <class Predicate>
  void load_tokens(const Predicate& is_wanted) {
    int scored = 0;
    for (int token = 0; token < problem_.tokens; ++token) {
      if (problem_.asked[token].target < 0) continue;
      ++scored;
      if (is_wanted(token)) tokens_.push_back(token);
    }
    has_few_tokens_ = scored <= cpu::kFewRows;
    std::fill(hidden_.at(live()), hidden_.at(room_for(live())), 0.0F);
    hidden_.rows = live();
    for_each_row(live(), [&](int slot) { cpu::load_row(problem_.hidden, token(slot), hidden_.at(slot)); });
  }

  // Calls `visit(first_col)` with each slab loaded in turn.
  template <class Visit>
  void for_each_slab(const Visit& visit) {
    for (int first = 0; first < problem_.vocab; first += slab_cols_) {
      const int cols = std::min(slab_cols_, problem_.vocab - first);
      weight_ = load_weight(first, cols);
      std::fill_n(bias_, cols, 0.0F);
      if (problem_.bias.data != nullptr)
        cpu::convert(cpu::plane_of(problem_.bias, first).transposed(), cpu::floats(bias_), 1, cols);
      visit(first);
    }
  }

  // Calls `task(block, thread)` in parallel, for blocks that tile a result.
  template <class Task>
  void for_each_block(int rows, int cols, const Task& task) const {
    const int64_t across = ceil_div(cols, kBlockCols);
    cpu::parallel_for(ceil_div(rows, kBlockRows) * across, threads_, [&](int64_t index, int thread) {
      const int row = static_cast<int>(index / across) * kBlockRows;
      const int col = static_cast<int>(index % across) * kBlockCols;
      task(Block{row, std::min(kBlockRows, rows - row), col, std::min(kBlockCols, cols - col)}, thread);
    });
  }

  template <class Task>
  void for_each_row(int rows, const Task& task) const {
    for_each_block(rows, 1, [&](const Block& block, int /*thread*/) {
      for (int row = block.row; row < block.row + block.rows; ++row) task(row);
    });
  }

  // Backward divides by forward's sums, so a token's scores must keep their bits among whichever tokens it has left.
  // Both passes take the kernel that suits forward. That may write to spare rows after `scores`.
  void compute_scores(const Block& block, const Matrix<float>& scores) const {
    const int rows = has_few_tokens_ ? block.rows : cpu::rows_in_whole_panels(block.rows);
    const Matrix<float> hidden = hidden_.row_range(block.row, rows);
    const Matrix<const float> weight = weight_.row_range(block.col, block.cols);
    const int step = has_few_tokens_ ? problem_.width : kScoreChain;
    int first = 0;
    do {
      const int depth = std::min(step, problem_.width - first);
      cpu::multiply(hidden.col_range(first, depth), weight.col_range(first, depth).transposed(),
                    scores.row_range(0, rows), first == 0 ? cpu::Write::kOverwrite : cpu::Write::kAdd);
      first += depth;
    } while (first < problem_.width);
    for (int row = 0; row < block.rows; ++row)
      make_scores(scores.at(row), bias_ + block.col, block.cols, problem_.asked.map);
  }

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] int live() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int token(int slot) const { return tokens_[slot]; }
  [[nodiscard]] const Matrix<float>& hidden() const { return hidden_; }
  [[nodiscard]] const Matrix<const float>& weight() const { return weight_; }
  [[nodiscard]] int slab_cols() const { return slab_cols_; }

 private:
  // Rows of adjacent floats are used where they lie.
  [[nodiscard]] Matrix<const float> load_weight(int first, int count) const {
    const cpu::Plane slab = cpu::plane_of(problem_.weight, first);
    if (cpu::has_float_rows(slab) && slab.strides[0] >= problem_.width) {
      return {static_cast<const float*>(slab.data), count, problem_.width, slab.strides[0]};
    }
    for_each_block(count, problem_.width, [&](const Block& block, int /*thread*/) {
      cpu::convert(slab.from(block.row, block.col), cpu::floats(block.of(widened_).data, widened_.row_stride),
                   block.rows, block.cols);
    });
    return widened_.row_range(0, count);
  }

  const Problem& problem_;
  int threads_;
  int slab_cols_;
  Matrix<float> hidden_;
  Matrix<float> widened_;
  Matrix<const float> weight_;
  float* bias_;
  std::vector<int> tokens_;
  bool has_few_tokens_ = false;  // In forward.
};

// One block for each thread.
class BlockScratch {
 public:
  BlockScratch(Arena& arena, int threads) : blocks_(Matrix<float>::take(arena, threads * kBlockRows, kBlockCols)) {}

  [[nodiscard]] Matrix<float> of(const Block& block, int thread) const {
    return Block{thread * kBlockRows, block.rows, 0, block.cols}.of(blocks_);
  }

 private:
  Matrix<float> blocks_;
};

void store_bias_gradient(const Backward& pass, const SlabWalk& walk, const Matrix<float>& dz, int first_col) {
  walk.for_each_block(1, dz.cols, [&](const Block& block, int /*thread*/) {
    // The tokens are summed one after another, which in fp32 would lose digits over a large batch.
    std::array<double, kBlockCols> sums{};
    for (int slot = 0; slot < dz.rows; ++slot) {
      for (int i = 0; i < block.cols; ++i) sums[i] += *dz.at(slot, block.col + i);
    }
    std::array<float, kBlockCols> rounded{};
    std::ranges::transform(sums, rounded.begin(), [](double sum) { return static_cast<float>(sum); });
    cpu::store_floats(rounded.data(), block.cols, pass.grad_bias, pass.problem.bias.dtype, first_col + block.col);
  });
}

void store_weight_gradient(const Backward& pass, const SlabWalk& walk, const Matrix<float>& dz, int first_col,
                           const BlockScratch& scratch) {
  const Problem& problem = pass.problem;
  walk.for_each_block(dz.cols, problem.width, [&](const Block& block, int thread) {
    const Matrix<float> sums = scratch.of(block, thread);
    cpu::multiply(dz.transposed().row_range(block.row, block.rows), walk.hidden().col_range(block.col, block.cols),
                  sums);
    for (int row = 0; row < block.rows; ++row) {
      const int64_t first = int64_t{first_col + block.row + row} * problem.width + block.col;
      cpu::store_floats(sums.at(row), block.cols, pass.grad_weight, problem.weight.dtype, first);
    }
  });
}

// Each slab's part is summed apart, so that a total is rounded only once for it.
void add_hidden_gradient(const SlabWalk& walk, const Matrix<float>& dz, int first_col, const BlockScratch& scratch,
                         const Matrix<float>& totals) {
  walk.for_each_block(dz.rows, totals.cols, [&](const Block& block, int thread) {
    const Matrix<float> sums = first_col == 0 ? block.of(totals) : scratch.of(block, thread);
    cpu::multiply(dz.row_range(block.row, block.rows), walk.weight().col_range(block.col, block.cols), sums);
    if (first_col == 0) return;
    for (int row = 0; row < block.rows; ++row) {
      float* total = block.of(totals).at(row);
      std::transform(total, total + block.cols, sums.at(row), total, std::plus{});
    }
  });
}

void store_hidden_gradient(const Backward& pass, const SlabWalk& walk, const Matrix<float>& sums) {
  const Problem& problem = pass.problem;
  const DType dtype = pass.grad_hidden_dtype;
  const int64_t width = problem.width;
  std::fill_n(static_cast<std::byte*>(pass.grad_hidden), problem.tokens * width * size_of(dtype), std::byte{});
  if (problem.vocab == 0) return;
  walk.for_each_row(walk.live(), [&](int slot) {
    cpu::store_floats(sums.at(slot), width, pass.grad_hidden, dtype, walk.token(slot) * width);
  });
}

void summarize_tokens(const Forward& pass, Arena& arena, const Context& context) {
  // One for each block across a slab, so that tasks share none.
  using Parts = std::array<Summary, kSlabCols / kBlockCols>;

  const Problem& problem = pass.problem;
  SlabWalk walk(problem, arena, context);
  const BlockScratch scratch(arena, walk.threads());
  auto* parts = arena.take<Parts>(problem.tokens);
  if (arena.is_measuring()) return;

  walk.load_tokens([](int /*token*/) { return true; });
  std::fill_n(parts, problem.tokens, Parts{});
  walk.for_each_slab([&](int first_col) {
    walk.for_each_block(walk.live(), walk.weight().rows, [&](const Block& block, int thread) {
      const Matrix<float> scores = scratch.of(block, thread);
      const int first_token = problem.first_token + first_col + block.col;
      walk.compute_scores(block, scores);
      for (int row = 0; row < block.rows; ++row) {
        const int token = walk.token(block.row + row);
        const auto [target, map] = problem.asked[token];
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

}  // namespace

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
  SlabWalk walk(problem, arena, context);
  const BlockScratch scratch(arena, walk.threads());
  const Matrix<float> slab = Matrix<float>::take(arena, SlabWalk::room_for(problem.tokens), walk.slab_cols());
  const Matrix<float> hidden_sums =
      Matrix<float>::take(arena, pass.grad_hidden != nullptr ? problem.tokens : 0, problem.width);
  if (arena.is_measuring()) return;

  if (pass.sum.reducer.reduces()) *pass.sum.result = softmax::find_weight(pass.sum.reducer);
  pass.zero_padding([](std::byte* memory, size_t bytes) { std::fill_n(memory, bytes, std::byte{}); });
  walk.load_tokens([&](int token) { return pass.upstream.reaches(token); });
  walk.for_each_slab([&](int first_col) {
    const Matrix<float> dz = Block{0, walk.live(), 0, walk.weight().rows}.of(slab);
    walk.for_each_block(dz.rows, dz.cols, [&](const Block& block, int /*thread*/) {
      walk.compute_scores(block, block.of(dz));
      for (int slot = block.row; slot < block.row + block.rows; ++slot) {
        const int token = walk.token(slot);
        const auto [target, map] = problem.asked[token];
        make_dz(dz.at(slot, block.col), block.cols, first_col + block.col,
                pass.upstream.slopes(token, problem.column_of(target), map), map);
      }
    });
    if (pass.grad_hidden != nullptr) add_hidden_gradient(walk, dz, first_col, scratch, hidden_sums);
    if (pass.grad_weight != nullptr) store_weight_gradient(pass, walk, dz, first_col, scratch);
    if (pass.grad_bias != nullptr) store_bias_gradient(pass, walk, dz, first_col);
  });
  if (pass.grad_hidden != nullptr) store_hidden_gradient(pass, walk, hidden_sums);
}

}  // namespace arcweld::head
