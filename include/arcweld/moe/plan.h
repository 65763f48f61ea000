// Which rows each expert owns, and which row each routed token goes to.
#pragma once

#include "arcweld/tensor.h"

namespace arcweld {

/// Expert e owns rows [begins[e], ends[e]) of a matrix. Both are contiguous int32 [E], and the ranges ascend without
/// overlapping. The CPU throws IndexError if they don't, or if one leaves the matrix. A GPU cuts it to the matrix.
struct ExpertRows {
  TensorView begins;
  TensorView ends;
};

/// What `moe_plan` wrote.
struct MoePlan {
  /// Contiguous int32 [..., k]: each slot's row, or -1 if it is skipped.
  TensorView rows;
  ExpertRows experts;
};

}  // namespace arcweld
