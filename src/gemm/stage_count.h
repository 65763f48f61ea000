// How many stages a mainloop has: as many as fit in the shared memory that the rest of its block leaves.
#pragma once

#include "core/common.h"

namespace arcweld::gemm {

inline constexpr int kKiB = 1 << 10;

// The shared memory of one SM.
inline constexpr int kHopperSmBytes = 228 * kKiB;
inline constexpr int kA100SmBytes = 164 * kKiB;

// A block's share of an SM, less what it holds besides its stages.
constexpr int bytes_left(int sm_bytes, int blocks_per_sm, size_t other_bytes) {
  constexpr int kReservedByCuda = kKiB;
  return sm_bytes / blocks_per_sm - kReservedByCuda - static_cast<int>(other_bytes);
}

template <int kBytesLeft, size_t kStageBytes>
  requires(kBytesLeft / int{kStageBytes} >= 2)  // One to fill while another is read.
inline constexpr int kStagesThatFit = kBytesLeft / int{kStageBytes};

}  // namespace arcweld::gemm
