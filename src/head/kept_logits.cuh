// The logits that forward keeps, so that backward needs no product to get dz.
//
// Each is stored as log2 of its exponential below its tile's maximum, in fp16. The error of that shrinks with the
// distance from the maximum, so the likely tokens are nearly exact, and so is the entropy's gradient on flat rows.
// Rounded logits lose the first, and rounded exponentials the second. The target's score is kept apart, in fp32.
#pragma once

#include "arcweld/head.h"
#include "head/columns.cuh"
#include "head/live_tokens.cuh"

namespace arcweld::head {

// All but `row_of_token` are by forward's packed rows.
struct Kept {
  static constexpr int kGroup = KeptLogits::kGroup;  // Columns for each maximum. It divides every tile's width.

  Kept(const Problem& problem, const KeptBuffers& buffers) {
    if (buffers.notes == nullptr) return;
    const int64_t tokens = problem.tokens;
    const auto groups = static_cast<int>(ceil_div(problem.weight.count, kGroup));
    logits = {static_cast<gpu::Float16*>(buffers.logits), problem.tokens, groups * kGroup, int64_t{groups} * kGroup};
    row_of_token = reinterpret_cast<int*>(buffers.notes);
    target_scores = buffers.notes + tokens;
    maxima = {buffers.notes + 2 * tokens, problem.tokens, groups, groups};
  }

  Matrix<gpu::Float16> logits;
  int* row_of_token = nullptr;
  float* target_scores = nullptr;
  Matrix<float> maxima;
};

// Where dz goes for some columns. Their start and `pitch` are multiples of `Kept::kGroup`.
struct Slab {
  Columns columns;
  void* dz;
  int pitch;
  Matrix<float> bias_terms;  // May be null.
};

// Writes what the product with `MakeDz` would.
void restore_dz(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Slab& slab);

}  // namespace arcweld::head
