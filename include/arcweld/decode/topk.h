// Block top-k: which blocks of the key-value cache each head of a sparse attention reads.
//
// Sequence b has n = min(ceil(seq_lens[b] / block_size), S) live blocks, and no score from column n on is read. The
// min(n, k) best are selected, exactly. The lower id wins a tie, -0 equals +0, and NaN counts as -inf.
//
// Every tensor may have any strides, so long as an output's elements don't overlap. On a GPU, rows of adjacent scores
// with k up to 32 are the fastest.
#pragma once

#include <cstdint>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

struct BlockTopkInputs {
  static constexpr int kMaxK = 8192;

  TensorView score;         ///< [heads, B, S]: bfloat16, float16 or float32. S is at most 2^24, heads * B at most 2^30.
  TensorView seq_lens;      ///< [B], in tokens: int32 or int64.
  std::int64_t block_size;  ///< Tokens in a block. S * block_size is at most 2^30.
  std::int64_t k;           ///< From 1 to kMaxK.
};

/// Where the sequences' tokens lie in a paged cache.
struct BlockTopkCache {
  TensorView req_to_token;  ///< [requests, M], int32: the place in the cache of each request's each token.
  TensorView slot_ids;      ///< [B], int32 or int64: each sequence's request.
  std::int64_t page_size;   ///< Divides block_size, into m pages.
};

/// Both are int32. Row b * heads + h belongs to head h of sequence b.
struct BlockTopkPages {
  static constexpr int kMaxEntries = 1 << 30;  ///< Of k * m.

  MutableTensorView page_table;  ///< [B * heads, k * m]
  MutableTensorView lengths;     ///< [B * heads]
};

/// Fills `out`, which is [heads, B, k] and int32, with the selected ids in ascending order, and then -1.
///
/// A negative length throws IndexError on the CPU. On a GPU that sequence's rows are -1.
ARCWELD_API void block_topk(const BlockTopkInputs& inputs, const MutableTensorView& out, const Context& context);

/// The pages of the selected blocks c[0] < c[1] < ..., and then 0:
///
///   page_table[row, i * m + j] = req_to_token[slot_ids[b], min(c[i] * block_size + j * page_size, M - 1)]
///                                / page_size * heads + h
///   lengths[row] = sum over i of min(block_size, seq_lens[b] - c[i] * block_size)
///
/// A negative length, or a slot outside [0, requests), throws IndexError on the CPU. On a GPU that sequence's rows
/// and lengths are -1.
ARCWELD_API void block_topk_pages(const BlockTopkInputs& inputs, const BlockTopkCache& cache,
                                  const BlockTopkPages& outputs, const Context& context);

}  // namespace arcweld
