// The operands' tiles in each stage of a ring, and a consumer's k-step.
#pragma once

#include "gemm/sm90/ring.cuh"
#include "gemm/sm90/shared_tile.cuh"
#include "gemm/stage_count.h"

namespace arcweld::gemm::sm90 {

// It is apart from its `Ring`, so that a block can keep all its barriers in one unit of the tiles' alignment.
// `kBytesLeft` is for both.
template <class A, class B, int kBytesLeft>
struct Stages {
  static constexpr int kCount = kStagesThatFit<kBytesLeft - kTileAlignment, sizeof(A) + sizeof(B)>;
  using Cursor = RingCursor<kCount>;

  A a[kCount];
  B b[kCount];

  // Waits for the next stage, starts its wgmmas, and returns it, to be released when they are done.
  template <class Element, bool kAccumulate, class Acc, int kClusterSize>
  ARCWELD_DEVICE int issue_step(Acc& acc, int first_row, Ring<kCount, kClusterSize>& ring, Cursor& cursor) const {
    const int stage = cursor.stage;
    ring.await_full(cursor);
    mma<Element, kAccumulate>(acc, a[stage], first_row, b[stage]);
    cursor.advance();
    return stage;
  }
};

}  // namespace arcweld::gemm::sm90
