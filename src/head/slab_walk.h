// The head's product on the CPU, in fp32, for any objective.
//
// Both passes walk the vocabulary a slab at a time. Within a slab, each task owns one block of a result, and no sum
// crosses tasks: the bits don't depend on the number of threads.
#pragma once

#include <algorithm>
#include <vector>

#include "core/cpu.h"
#include "gemm/cpu/multiply.h"
#include "head/operands.h"
#include "softmax/math.h"

namespace arcweld::head {

inline constexpr int kBlockRows = 256;
inline constexpr int kBlockCols = 256;
inline constexpr int kSlabCols = 8 * kBlockCols;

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
  SlabWalk(const Operands& head, const softmax::ScoreMap& map, Arena& arena, const Context& context)
      : head_(head),
        map_(map),
        threads_(cpu::thread_count(context)),
        slab_cols_(std::min(kSlabCols, head.vocab)),
        hidden_(Matrix<float>::take(arena, room_for(head.tokens), head.width)),
        widened_(Matrix<float>::take(arena, slab_cols_, head.width)),
        bias_(arena.take<float>(slab_cols_)) {}

  // The rows that `compute_scores` may touch for so many tokens.
  static int room_for(int tokens) { return tokens + cpu::rows_in_whole_panels(0); }

  // Takes the tokens that are live in forward, and that this pass wants.
  template <class IsLive, class IsWanted>
  void load_tokens(const IsLive& is_live, const IsWanted& is_wanted) {
    int scored = 0;
    for (int token = 0; token < head_.tokens; ++token) {
      if (!is_live(token)) continue;
      ++scored;
      if (is_wanted(token)) tokens_.push_back(token);
    }
    has_few_tokens_ = scored <= cpu::kFewRows;
    std::fill(hidden_.at(live()), hidden_.at(room_for(live())), 0.0F);
    hidden_.rows = live();
    for_each_row(live(), [&](int slot) { cpu::load_row(head_.hidden, token(slot), hidden_.at(slot)); });
  }

  void load_slab(int first) {
    const int cols = std::min(slab_cols_, head_.vocab - first);
    weight_ = load_weight(first, cols);
    std::fill_n(bias_, cols, 0.0F);
    if (head_.bias.data != nullptr)
      cpu::convert(cpu::plane_of(head_.bias, first).transposed(), cpu::floats(bias_), 1, cols);
  }

  // Calls `visit(first_col)` with each slab loaded in turn.
  template <class Visit>
  void for_each_slab(const Visit& visit) {
    for (int first = 0; first < head_.vocab; first += slab_cols_) {
      load_slab(first);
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
  void compute_scores(const Block& block, const Matrix<float>& scores) const;

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] int live() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int token(int slot) const { return tokens_[slot]; }
  [[nodiscard]] const Matrix<float>& hidden() const { return hidden_; }
  [[nodiscard]] const Matrix<const float>& weight() const { return weight_; }
  [[nodiscard]] int slab_cols() const { return slab_cols_; }

 private:
  // Rows of adjacent floats are used where they lie.
  [[nodiscard]] Matrix<const float> load_weight(int first, int count) const {
    const cpu::Plane slab = cpu::plane_of(head_.weight, first);
    if (cpu::has_float_rows(slab) && slab.strides[0] >= head_.width) {
      return {static_cast<const float*>(slab.data), count, head_.width, slab.strides[0]};
    }
    for_each_block(count, head_.width, [&](const Block& block, int /*thread*/) {
      cpu::convert(slab.from(block.row, block.col), cpu::floats(block.of(widened_).data, widened_.row_stride),
                   block.rows, block.cols);
    });
    return widened_.row_range(0, count);
  }

  const Operands& head_;
  softmax::ScoreMap map_;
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

}  // namespace arcweld::head
