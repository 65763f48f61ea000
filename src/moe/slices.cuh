// Gets the GPU ready for a projection: lists the slices of the experts' rows, and zeroes the rows that none owns.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/grouped_schedulers.cuh"
#include "moe/products.h"

namespace arcweld::moe {

// The scratch memory of the GPU's products.
struct alignas(gemm::Slice) Schedule {
  unsigned job_claims;
  unsigned finished_jobs;
  int slice_count;

  static int most_slices(const Groups& groups, int slice_rows) {
    return std::min(groups.rows, groups.count + groups.rows / slice_rows);
  }

  ARCWELD_INLINE gemm::Slice* slices() { return reinterpret_cast<gemm::Slice*>(this + 1); }
};

inline constexpr int kLeastSliceRows = 128;

// Also clears the counters. Zeroes nothing without `out`, which is contiguous.
void list_slices(const gpu::Stream& stream, const Groups& groups, int slice_rows, Schedule* schedule,
                 const MutableTensorView* out);

}  // namespace arcweld::moe
