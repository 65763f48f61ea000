// The order of scores, and the arithmetic of lengths and pages.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/divisor.h"

namespace arcweld::topk {

// What fills a row past its selection, and all of a row that has a bad index.
inline constexpr int kNoBlock = -1;

// Stands for the scores past the live blocks, which aren't read. With their higher ids they lose to every live one.
inline constexpr float kDeadScore = -kInfinity;

// NaN counts as -inf.
ARCWELD_INLINE float without_nan(float score) {
#ifdef __CUDA_ARCH__
  return fmaxf(score, -kInfinity);
#else
  return score > -kInfinity ? score : -kInfinity;  // Unlike fmaxf, this vectorises.
#endif
}

// An integer that orders as the scores do. It is never 0.
ARCWELD_INLINE uint32_t to_level(float score) {
  const auto bits = std::bit_cast<uint32_t>(without_nan(score) + 0.0F);  // The sum turns -0 into +0.
  return bits ^ (static_cast<uint32_t>(static_cast<int>(bits) >> 31) | 0x80000000U);
}

ARCWELD_INLINE float to_score(uint32_t level) {
  return std::bit_cast<float>(level ^ (static_cast<uint32_t>(static_cast<int>(~level) >> 31) | 0x80000000U));
}

// A block's place in the whole order: by score, and then by lower id. No two are equal, and none is 0.
using Key = uint64_t;

ARCWELD_INLINE Key to_key(float score, int id) { return Key{to_level(score)} << 32U | ~static_cast<uint32_t>(id); }
ARCWELD_INLINE uint32_t level_of(Key key) { return static_cast<uint32_t>(key >> 32U); }
ARCWELD_INLINE int id_of(Key key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

// How a sequence is cut into blocks.
struct Blocks {
  Divisor size;
  int max_tokens;  // What a whole row of scores covers.

  [[nodiscard]] ARCWELD_INLINE int live_tokens(int64_t seq_len) const {
    return static_cast<int>(std::clamp<int64_t>(seq_len, 0, max_tokens));
  }

  [[nodiscard]] ARCWELD_INLINE int count(int tokens) const { return size.divide(tokens + (size.value() - 1)); }

  // The tokens in `selected` ascending blocks. Only the last can be partial.
  [[nodiscard]] ARCWELD_INLINE int tokens_in(const int* ids, int selected, int tokens) const {
    if (selected == 0) return 0;
    return (selected - 1) * size.value() + std::min(size.value(), tokens - ids[selected - 1] * size.value());
  }
};

// How blocks are cut into pages.
struct Pages {
  Divisor size;
  Divisor per_block;
  int last_position;  // The last column of `req_to_token`.

  // The column of `req_to_token` that decides an entry of the page table.
  [[nodiscard]] ARCWELD_INLINE int position(const int* ids, int entry) const {
    const int rank = per_block.divide(entry);
    const int page = (ids[rank] - rank) * per_block.value() + entry;
    return std::min(page * size.value(), last_position);
  }

  // Rounds down, and wraps, as PyTorch's int32 arithmetic does.
  [[nodiscard]] ARCWELD_INLINE int entry(int token, int heads, int head) const {
    const int page = token < 0 ? ~size.divide(~token) : size.divide(token);
    return static_cast<int>(int64_t{page} * heads + head);
  }
};

}  // namespace arcweld::topk
