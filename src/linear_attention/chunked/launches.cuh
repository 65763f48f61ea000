// The kernels of both passes, in the order in which they run after the plan's.
#pragma once

#include "linear_attention/chunked/records.cuh"

namespace arcweld::chunked {

// What every kernel gets.
struct Work {
  TokenMap q;
  TokenMap k;
  TokenMap v;
  Plan plan;
  Records records;
};

// Writes the transitions, and the solutions if there is room for them.
void prepare(const gpu::Stream& stream, const Problem& problem, const Work& work);

// Writes the outputs and the final states.
void scan(const gpu::Stream& stream, const Forward& pass, const Work& work);

// Writes the images of the states and of their gradients, and the gradients of v and of the initial states.
void scan(const gpu::Stream& stream, const Backward& pass, const Work& work, const TokenMap& grad_out);

// Writes the gradients of q, k and the gates.
void differentiate(const gpu::Stream& stream, const Backward& pass, const Work& work, const TokenMap& grad_out);

}  // namespace arcweld::chunked
