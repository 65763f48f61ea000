// The small sums that follow the head's products.
#pragma once

#include "head/live_tokens.cuh"

namespace arcweld::head {

// Merges each live row's partial sums, and writes every token's results.
void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live,
                    const Matrix<PartialSum>& partial_sums, const float* target_scores);

// Sums one slab's `MakeDz::warp_sums` into the bias's gradient, from `first_col` on.
void sum_bias_gradient(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live,
                       const Matrix<float>& warp_sums, int first_col);

}  // namespace arcweld::head
