// A support's products, which touch only its rows of the weight.
#pragma once

#include "head/stats/stats.h"

namespace arcweld::head {

// Writes the scores of each token's support into its record.
void score_support(const FullForward& pass, const Context& context);
void score_support(const FullForward& pass, const Site& site);

// The gradients, where `pass.listed` is all of dz.
void multiply_terms(const Backward& pass, Arena& arena, const Context& context);
void multiply_terms(const Backward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::head
