// What the kernels leave for one another in the workspace, for each chunk and value head.
//
// Take a chunk that starts from the state S, with q and k normalised and q scaled. D[i, j] is the decay from after
// token j up to and with token i, and e that from the chunk's start. Token i adds outer(k_i, u_i) to the state, where
//
//   U = T R      R = V - e K S      T = (I + strict_lower(beta D * K K^T))^-1 beta
//
//   out = e Q S + M R          M = (D * Q K^T) T
//   S'  = e[63] S + Y^T R      Y = T^T (D[63] K)
//
// When keys repeat, the sums over a chunk's u_i cancel, and bf16 is too short for their terms. So those sums are taken
// beforehand, inside M and Y, at a higher precision.
//
// The products read q and k as they came. Their norms and the scale are factors of rows and columns.
#pragma once

#include "linear_attention/chunked/tiles.cuh"

namespace arcweld::chunked {

// Each has an entry for each token.
struct alignas(16) Decays {
  // D[i, j].
  ARCWELD_DEVICE static float between(float log_i, float log_j) { return fast_exp2(log_i - log_j); }

  // e[63].
  [[nodiscard]] ARCWELD_DEVICE float whole() const { return fast_exp2(log[kChunk - 1]); }

  float log[kChunk];       // log2(e).
  float of_query[kChunk];  // e, times the scale and q's inverse norm.
  float of_key[kChunk];    // e, times k's inverse norm.
};

// All that a scan needs.
struct Transition {
  Wide writers;      // Y.
  Square attention;  // M^T.
  Decays decays;
};

struct alignas(16) Derivatives {
  float inverse_norms[2][kChunk];  // Of q, and of k.
  float a[kChunk];                 // The log-decay's, by a.
  float a_log[kChunk];             // The same, by A_log.
  float b[kChunk];                 // Beta's by b, over beta squared.
};

// What only the gradients need.
struct Solution {
  Square solver[2];  // T^T, as a high and a low part.
  Derivatives derivatives;
};

// A state or its gradient, transposed and rounded.
struct StateImage {
  Wide slices[kSlices];
};

// Loads a record, or a part of one.
template <class T>
ARCWELD_DEVICE void load_record(T& shared, const T& global, gpu::Barrier& landed) {
  static_assert(sizeof(T) % 16 == 0);
  gpu::ptx::cp_async_bulk(gpu::ptx::space_cluster, gpu::ptx::space_global, &shared, &global, sizeof(T), landed.state());
}

// Those of backward alone are null in forward.
struct Records {
  [[nodiscard]] ARCWELD_DEVICE int64_t index(int chunk, int head) const { return int64_t{chunk} * value_heads + head; }

  int value_heads;
  Transition* transitions;
  Solution* solutions = nullptr;
  StateImage* states = nullptr;       // The one that enters the chunk.
  StateImage* grad_states = nullptr;  // Of the one that leaves it.
  float2* shares = nullptr;           // Of the gradients of A_log and dt_bias.
};

// R^T for a slice of the values, from `recalled`, which is (K S)^T.
ARCWELD_DEVICE SquareRegisters errors_of(const SquareRegisters& values, SquareSums& recalled, const ByColumn& of_key) {
  return SquareRegisters::of([&](int r, int c) { return fmaf(-of_key[c], recalled.at(r, c), values.at(r, c)); });
}

}  // namespace arcweld::chunked
