// The arithmetic of lengths and pages.
#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "core/topk_key.h"

namespace arcweld::topk {

// What fills a row past its selection, and all of a row that has a bad index.
inline constexpr int kNoBlock = -1;

// Stands for the scores past the live blocks, which aren't read. With their higher ids they lose to every live one.
inline constexpr float kDeadScore = -kInfinity;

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
