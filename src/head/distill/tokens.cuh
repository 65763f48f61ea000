// The small kernels on either side of distillation's products: which tokens are live, and what each comes to.
#pragma once

#include "head/distill/pass.h"
#include "head/live_tokens.cuh"

namespace arcweld::head::distill {

// For each row. On an H100 that is one for each SM, so that a row of tiles fills whole waves.
inline constexpr int kMostChains = 132;

// The tokens that aren't masked. `unused` has a byte for each token.
void number_unmasked(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, std::byte* unused);

// Those of them that a gradient reaches, with their slopes.
void number_reached(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, Slopes* slopes);

// Merges each live row's chains, and concludes every token. `Sums` is `Summary` or `MixtureSums`.
template <class Sums>
void merge_chains(const gpu::Stream& stream, const Results& results, const LiveTokens& live,
                  const Matrix<Sums>& chains);

template <class Sums>
void merge_ranks(const gpu::Stream& stream, const Results& results);

}  // namespace arcweld::head::distill
