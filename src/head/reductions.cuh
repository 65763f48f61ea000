// The small sums that follow forward's product.
#pragma once

#include "head/live_tokens.cuh"
#include "head/summarize.cuh"

namespace arcweld::head {

// Merges each live row's chains, and concludes every token. This and the next also reduce the loss.
void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, const TokenSlopes* rows,
                    const ChainSummaries& chains);

// Merges every rank's summaries, and writes the results.
void finish_sharded_forward(const gpu::Stream& stream, const Forward& pass);

}  // namespace arcweld::head
