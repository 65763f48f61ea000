#pragma once

#include "head/gradient_products.cuh"
#include "head/head.h"

namespace arcweld::head {

// Writes the terms of `pass.listed` over a slab of dense dz, and corrects its sums for the bias.
void write_terms(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Slab& slab);

}  // namespace arcweld::head
