// The checks of `cu_seqlens`, the bounds of sequences that are packed into one row.
#pragma once

#include "core/checks.h"
#include "core/indices.h"

namespace arcweld {

// Returns the number of sequences. `input` names the tensor whose rows `batch` counts.
inline int64_t check_packing(Checks& check, const TensorView& cu_seqlens, std::string_view input, int64_t batch) {
  check.tensor("cu_seqlens", cu_seqlens).index().shape({"N + 1"});
  if (batch != 1) check.fail(input, "'s batch size B must be 1 with cu_seqlens, but is ", batch);
  if (cu_seqlens.numel() == 0) check.fail("cu_seqlens must have at least one entry, but has none");
  return cu_seqlens.numel() - 1;
}

// Reads the bounds of `count` sequences, which must be in host memory if they are given.
inline void check_bounds(const Checks& check, const Indices& bounds, int64_t count, int64_t tokens) {
  for (int64_t index = 0, previous = 0; bounds.is_given() && index <= count; ++index) {
    const int64_t bound = bounds[index];
    if (bound < previous || bound > tokens) {
      check.fail<IndexError>("cu_seqlens must not fall or leave [0, ", tokens, "], but is ", bound, " at entry ",
                             index);
    }
    previous = bound;
  }
}

}  // namespace arcweld
