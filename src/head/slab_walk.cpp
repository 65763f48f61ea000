#include "head/slab_walk.h"

namespace arcweld::head {
namespace {

// A logit's absolute error is its probability's relative one, so Eigen gets shorter chains than it would choose.
constexpr int kScoreChain = 128;

// Turns products into scores.
ARCWELD_VECTORIZED void make_scores(float* row, const float* bias, int count, const softmax::ScoreMap map) {
  for (int i = 0; i < count; ++i) row[i] += bias[i];
  if (!map.is_capped()) return;
  for (int i = 0; i < count; ++i) row[i] = map.cap(row[i]);
}

}  // namespace

void SlabWalk::compute_scores(const Block& block, const Matrix<float>& scores) const {
  const int rows = has_few_tokens_ ? block.rows : cpu::rows_in_whole_panels(block.rows);
  const Matrix<float> hidden = hidden_.row_range(block.row, rows);
  const Matrix<const float> weight = weight_.row_range(block.col, block.cols);
  const int step = has_few_tokens_ ? head_.width : kScoreChain;
  int first = 0;
  do {
    const int depth = std::min(step, head_.width - first);
    cpu::multiply(hidden.col_range(first, depth), weight.col_range(first, depth).transposed(),
                  scores.row_range(0, rows), first == 0 ? cpu::Write::kOverwrite : cpu::Write::kAdd);
    first += depth;
  } while (first < head_.width);
  for (int row = 0; row < block.rows; ++row) make_scores(scores.at(row), bias_ + block.col, block.cols, map_);
}

}  // namespace arcweld::head
