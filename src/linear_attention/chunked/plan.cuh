// The sequences, cut into chunks on the device. No other kernel reads their bounds.
#pragma once

#include <initializer_list>

#include "cuda/runtime.cuh"
#include "cuda/thread.cuh"
#include "linear_attention/chunked/problem.h"

namespace arcweld::chunked {

// A sequence's last chunk may be short. Its tokens are then the last rows of its matrices, and zeros come before them.
struct alignas(8) Chunk {
  [[nodiscard]] ARCWELD_DEVICE bool is_empty() const { return padding == kChunk; }
  [[nodiscard]] ARCWELD_DEVICE bool has(int row) const { return row >= padding; }
  [[nodiscard]] ARCWELD_DEVICE int64_t token(int row) const { return first_token + row - padding; }

  int first_token;
  int padding;
};

struct alignas(16) Span {
  [[nodiscard]] ARCWELD_DEVICE int chunk_count() const { return ceil_div(length, kChunk); }
  [[nodiscard]] ARCWELD_DEVICE Chunk chunk(int index) const {
    return {first_token + index * kChunk, max((index + 1) * kChunk - length, 0)};
  }

  int first_token;
  int length;
  int first_chunk;
};

// Of all the sequences together. Bad bounds leave every one empty.
struct Coverage {
  int first_token;
  int end_token;
  int chunks;
  bool are_bounds_bad;
};

struct Plan {
  static Plan take(Arena& arena, const Sequences& sequences);

  int most_chunks;  // For any bounds. Those that aren't needed are empty.
  Chunk* chunks;
  Span* spans;
  Coverage* coverage;
};

// A result that has `width` elements for each token and head.
struct TokenResult {
  ByToken tensor;
  int heads;
  int width;
};

// Fills the plan. In `results` it also writes 0 for the tokens of no sequence, or `if_bad` for all if bounds are bad.
void make_plan(const gpu::Stream& stream, const Sequences& sequences, const Plan& plan,
               std::initializer_list<TokenResult> results, float if_bad);

}  // namespace arcweld::chunked
