// Gets the GPU ready for a projection: lists the segments of the experts' rows, and zeroes the rows that none owns.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/schedulers/grouped_schedulers.cuh"
#include "moe/products.h"

namespace arcweld::moe {

// The scratch memory of the GPU's products.
struct alignas(gemm::Segment) Schedule {
  unsigned job_claims;
  unsigned finished_jobs;
  int segment_count;

  static int most_segments(const Groups& groups, int segment_rows) {
    return std::min(groups.rows, groups.count + groups.rows / segment_rows);
  }

  ARCWELD_INLINE gemm::Segment* segments() { return reinterpret_cast<gemm::Segment*>(this + 1); }
};

inline constexpr int kLeastSegmentRows = 128;

// Also clears the counters. Zeroes nothing without `out`, which is contiguous.
void list_segments(const gpu::Stream& stream, const Groups& groups, int segment_rows, Schedule* schedule,
                   const MutableTensorView* out);

}  // namespace arcweld::moe
