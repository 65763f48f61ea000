// The small sums that follow the head's products.
#pragma once

#include "head/summarize.cuh"

namespace arcweld::head {

// Merges each live row's chains, and concludes every token. This and the next also reduce the loss.
void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live,
                    const ChainSummaries& chains);

// Merges every rank's summaries, and writes the results.
void finish_sharded_forward(const gpu::Stream& stream, const Forward& pass);

// Sums one slab's terms into the bias's gradient, from `first_col` on.
void sum_bias_gradient(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live,
                       const Matrix<float>& bias_terms, int first_col);

}  // namespace arcweld::head
