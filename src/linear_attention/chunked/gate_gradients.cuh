// The gradients of a chunk's gates, from terms that its products leave in shared memory.
//
// A log-decay's gradient is the sum of the terms whose decay spans that token. A token's term with itself has no decay,
// and is left out. So nothing large cancels when the decay is strong.
#pragma once

#include "linear_attention/chunked/gates.cuh"

namespace arcweld::chunked {

inline constexpr int kSides = 2;
inline constexpr int kGradientWarps = kSides * gpu::kWarpsPerWarpgroup;

struct GateTerms {
  // For one warp. Gives the chunk's shares of the gradients of A_log and dt_bias.
  ARCWELD_DEVICE float2 conclude(const Backward& pass, const Chunk& chunk, int head, const Decays& decays,
                                 const Derivatives& derivatives) const {
    float through_chunk = 0;
#pragma unroll
    for (const float term : of_states) through_chunk += term;
    float later[kTokensPerLane];
    float earlier[kTokensPerLane];
#pragma unroll
    for (int index = 0; index < kTokensPerLane; ++index) {
      const int row = lane_token(index);
      later[index] = ending[0][row] + ending[1][row];
#pragma unroll
      for (const auto& terms : starting) later[index] -= terms[row];
      earlier[index] = row == 0 ? decays.whole() * through_chunk : leaving[row - 1];
    }
    running_sums<true>(later);
    running_sums(earlier);

    std::array<float, 2> shares{};
#pragma unroll
    for (int index = 0; index < kTokensPerLane; ++index) {
      const int row = lane_token(index);
      if (!chunk.has(row)) continue;
      const auto store = [&](const ByToken& gradient, float value) {
        if (gradient.data == nullptr) return;
        gpu::store_float(gradient.data, gradient.dtype, gradient.offset(chunk.token(row), head), value);
      };
      const float grad_log_decay = later[index] + earlier[index];
      store(pass.grad_a, grad_log_decay * derivatives.a[row]);
      store(pass.grad_b, of_beta[row] * derivatives.b[row]);
      shares[0] += grad_log_decay * derivatives.a_log[row];
      shares[1] += grad_log_decay * derivatives.a[row];
    }
    shares = gpu::warp_sum(shares);
    return {shares[0], shares[1]};
  }

  float ending[kSides][kChunk];            // Whose decay ends with a token.
  float starting[kGradientWarps][kChunk];  // Whose decay starts after a token, and ends with a later one.
  float leaving[kChunk];                   // Whose decay starts after a token, and runs to the chunk's end.
  float of_states[kGradientWarps];         // <S, dS'>, which spans the whole chunk.
  float of_beta[kChunk];                   // dR_i . u_i.
};

}  // namespace arcweld::chunked
