// What the ways of selecting share. One thread block owns one row.
#pragma once

#include "cuda/reduce.cuh"
#include "decode/topk.h"

namespace arcweld::topk {

using gpu::kAllLanes;
using gpu::kWarpSize;
using gpu::lane_index;
using gpu::thread_index;
using gpu::warp_index;
using gpu::warp_sum;

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;

// Each way of selecting takes a row with `k < count`, and writes the ids of its `k` best blocks in ascending order.
template <class T>
struct Row {
  Strided<const T> scores;
  int count;
  int k;
  Strided<int> ids;
};

// A bit for each lane.
ARCWELD_DEVICE uint32_t vote(bool condition) { return __ballot_sync(kAllLanes, condition ? 1 : 0); }
ARCWELD_DEVICE int lanes_where(bool condition) { return __popc(vote(condition)); }
ARCWELD_DEVICE int earlier_lanes_where(bool condition) { return __popc(vote(condition) & ((1U << lane_index()) - 1)); }

}  // namespace arcweld::topk
