// The ring of stages between one producer thread and the warpgroups that multiply.
#pragma once

#include "gemm/sm90/shared_tile.cuh"

namespace arcweld::gemm::sm90 {

struct NoChore {
  ARCWELD_DEVICE static constexpr bool is_done() { return true; }
  ARCWELD_DEVICE static void do_piece() {}
};

// Each of a cluster's `kClusterSize` blocks loads its own `kRows` of A, and its part of B for all of them.
//
// A stage is `full` when TMA's bytes have landed, from every block. It is `empty` when every warp that reads it, in
// every block, has finished: the next load writes to all of them.
template <class Problem, int kRows, int kCols, int kStages, int kClusterSize>
class Pipeline {
 public:
  static constexpr bool kIsDense = std::is_same_v<decltype(Problem::a), Matrix<const typename Problem::Element>>;
  static constexpr int kRowsPerGroupedBox = kIsInterleaved<decltype(Problem::a)> ? kInterleavedRows : kRows;
  static constexpr int kRowsPerBox = kIsDense ? kLiveGranule : kRowsPerGroupedBox;
  using StageA = SharedTile<decltype(Problem::a), kRows, Problem::kMajorA, 1, kRowsPerBox>;
  using StageB = SharedTile<decltype(Problem::b), kCols, Problem::kMajorB, kClusterSize,
                            Problem::kIsTransposed ? kWidthGranule : kCols / kClusterSize>;
  using Cursor = RingCursor<kStages>;

  static constexpr Cursor kProducerStart{.parity = 1};  // Every stage starts empty.

  ARCWELD_DEVICE void init_barriers(int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(1);
      empty_[stage].init(kClusterSize * reading_warps);
    }
  }

  ARCWELD_DEVICE static int steps(const Tile& tile) { return ceil_div(tile.k_size - first_k(tile), kStepK); }

  ARCWELD_DEVICE void load(const TensorMaps<Problem>& maps, const Tile& tile, Cursor& cursor) {
    const int rows = kIsDense ? live_part(tile.row_end - tile.row, kRows) : kRows;
    int cols = Problem::kIsTransposed ? round_up(tile.group.rows(), kWidthGranule) : kCols;
    if constexpr (kIsDense && StageB::kTransposed) cols = live_part(tile.col_end - tile.col, kCols);
    for (int k = first_k(tile); k < tile.k_size; k += kStepK, cursor.advance()) {
      gpu::Barrier& full = full_[cursor.stage];
      empty_[cursor.stage].wait(cursor.parity);
      full.arrive_expecting((rows + cols) * StageB::kRowBytes);
      const int start = tile.k_start + k;
      a_[cursor.stage].load(maps.a, tile.group, tile.row, rows, start, 0, full);
      if (tile.is_folded) {
        b_[cursor.stage].load_alone(maps.b, tile.group, tile.col, start, full);
      } else {
        b_[cursor.stage].load(maps.b, tile.group, tile.col, cols, start, kClusterSize > 1 ? gpu::rank_in_cluster() : 0,
                              full);
      }
    }
  }

  // For the producer: a block must outlive the others' last arrivals at its barriers.
  ARCWELD_DEVICE void drain(Cursor cursor) {
    for (int stage = 0; stage < kStages; ++stage, cursor.advance()) empty_[cursor.stage].wait(cursor.parity);
  }

  // Sums a tile's rows from `first_row` on, and calls `on_issued()` once its last wgmmas have started. It keeps one
  // stage's wgmmas in flight while it does a piece of the `chore`, and waits for the next stage. It finishes the chore.
  template <class Acc, class Chore, class OnIssued>
  ARCWELD_DEVICE void multiply(Acc& acc, int steps, int first_row, Cursor& cursor, Chore&& chore,
                               const OnIssued& on_issued) {
    int previous = issue_step<false>(acc, first_row, cursor);
#pragma unroll 1
    for (int step = 1; step < steps || !chore.is_done(); ++step) {
      if (step < steps) {
        const int current = issue_step<true>(acc, first_row, cursor);
        gpu::wgmma_await<1>();
        release(previous);
        previous = current;
      }
      if (!chore.is_done()) chore.do_piece();
    }
    on_issued();
    gpu::wgmma_await<0>();
#pragma unroll
    for (auto& strip : acc.strips) gpu::pin_registers(strip);
    release(previous);
  }

 private:
  // Boxes past the end are left out. TMA takes so long to fill one with zeros that the products would wait for it.
  ARCWELD_DEVICE static int live_part(int live, int most) { return round_up(min(max(live, 0), most), kLiveGranule); }

  // An empty sum takes one step outside the operands, where TMA reads zeros. Clearing the sums on a branch instead
  // makes the compiler keep two sets of them.
  ARCWELD_DEVICE static int first_k(const Tile& tile) { return tile.k_size == 0 ? -kStepK : 0; }

  // Starts the wgmmas of the next stage, and returns that stage.
  template <bool kAccumulate, class Acc>
  ARCWELD_DEVICE int issue_step(Acc& acc, int first_row, Cursor& cursor) {
    const int stage = cursor.stage;
    full_[stage].wait(cursor.parity);
    const uint64_t a = StageA::advance(a_[stage].descriptor(), first_row, 0);
    const uint64_t b = b_[stage].descriptor();
    gpu::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kStepK; k += kMmaK) {
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        gpu::wgmma<typename Problem::Element, StageA::kTransposed, StageB::kTransposed>(
            acc.strips[strip], StageA::advance(a, strip * Acc::kStripRows, k), StageB::advance(b, 0, k),
            kAccumulate || k > 0);
      }
    }
    gpu::wgmma_commit();
    cursor.advance();
    return stage;
  }

  ARCWELD_DEVICE void release(int stage) {
    if (gpu::lane_index() >= kClusterSize) return;
    if constexpr (kClusterSize > 1) {
      empty_[stage].arrive_at(gpu::lane_index());
    } else {
      empty_[stage].arrive();
    }
  }

  StageA a_[kStages];
  StageB b_[kStages];
  gpu::Barrier full_[kStages];
  gpu::Barrier empty_[kStages];
};

}  // namespace arcweld::gemm::sm90
