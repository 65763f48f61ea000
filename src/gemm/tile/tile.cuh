// What a scheduler hands to a mainloop and its epilogue.
#pragma once

#include "gemm/operands.h"

namespace arcweld::gemm {

inline constexpr int kGranuleK = 64;     // Every k-step divides it.
inline constexpr int kLiveGranule = 64;  // Rows or columns that a mainloop may leave out together.

// One rectangle of the result, and the range of K to sum for it. Rows are along M, and columns along N.
struct Tile {
  int row;
  int col;
  int row_end;  // Of a GEMM that isn't grouped. From the next multiple of kLiveGranule on, the sums may be anything.
  int col_end;  // Likewise, if its B is MN-major.
  int k_size;
  int k_start;  // 0 if the sum is empty.
  // A chain is a run of tiles along a row that one thread sees in order, so that it can reduce them in registers.
  int chain;
  bool opens_chain;
  bool closes_chain;
  bool keeps_turn;  // Whether the next tile is of the same chain, in a mainloop that interleaves them.
  bool is_folded;   // Whether it is one block's alone, and not a cluster's.
  Group group;      // The others count from the start of its matrices.
};

}  // namespace arcweld::gemm
