// Which tokens are live in the ops that take a target.
#pragma once

#include "head/head.h"
#include "head/live_tokens.cuh"

namespace arcweld::head {

// Those that are neither ignored nor bad. It sets only each row's target and factor.
void number_targets(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, TokenSlopes* rows);

// Those of them that a gradient reaches. Kept exponentials are multiplied where they lie, so with them it is all.
void number_targets(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, TokenSlopes* rows);

}  // namespace arcweld::head
