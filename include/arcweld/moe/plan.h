// Which rows each expert owns, and which row each routed token goes to.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arcweld/context.h"
#include "arcweld/export.h"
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

/// The experts that a router chose.
struct MoeRouting {
  static constexpr int kMaxExperts = 8192;

  /// [..., k], int32 or int64, with any strides. An id outside [0, num_experts) is a skipped slot.
  TensorView expert_ids;
  /// From 1 to kMaxExperts.
  std::int64_t num_experts;
  /// Each expert's begin is the previous end, rounded up to a multiple of this.
  std::int64_t pad_to = 1;
};

/// The rows that any routing of this shape fits in, with the last expert's padding: the number of slots if `pad_to` is
/// 1. It may be at most 2^30. Reads no ids.
ARCWELD_API std::int64_t moe_num_rows(const MoeRouting& routing);

/// Sorts the slots by expert, keeping their row-major order within each. The outputs are those of `MoePlan`.
ARCWELD_API void moe_plan(const MoeRouting& routing, const MutableTensorView& rows, const MutableTensorView& begins,
                          const MutableTensorView& ends, const Context& context);
ARCWELD_API std::size_t moe_plan_workspace_bytes(const MoeRouting& routing, const MutableTensorView& rows,
                                                 const MutableTensorView& begins, const MutableTensorView& ends,
                                                 const Context& context);

/// Writes the `ExpertRows` of a matrix that is already sorted, in which expert e has the next `counts[e]` rows.
/// `counts` is [E], int32 or int64. The CPU throws IndexError for a negative count, or a total above `num_rows`. A GPU
/// takes the former as 0, and cuts the ranges at `num_rows`. Needs no workspace.
ARCWELD_API void moe_plan_from_counts(const TensorView& counts, std::int64_t num_rows, const MutableTensorView& begins,
                                      const MutableTensorView& ends, const Context& context);

}  // namespace arcweld
