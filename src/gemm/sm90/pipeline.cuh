// Both ends of a ring of stages, for any of problems.cuh's GEMMs: loading a tile's k-steps, and multiplying them.
#pragma once

#include "gemm/problems.cuh"
#include "gemm/sm90/stages.cuh"
#include "gemm/sm90/tile_loader.cuh"

namespace arcweld::gemm::sm90 {

struct NoChore {
  ARCWELD_DEVICE static constexpr bool is_done() { return true; }
  ARCWELD_DEVICE static void do_piece() {}
};

// Each block of a cluster loads its own `kRows` of A, and its share of B for all of them.
template <class Problem, int kRows, int kCols, int kClusterSize, int kBytesLeft>
class Pipeline {
  using Element = Problem::Element;
  using Step = KStep<sizeof(Element)>;
  static_assert(kGranuleK % Step::kK == 0);

  static constexpr bool kIsGrouped = !std::is_same_v<decltype(Problem::a), Matrix<const Element>>;
  static constexpr int kRowsPerGroupedBox = kIsInterleaved<decltype(Problem::a)> ? kInterleavedRows : kRows;
  using A = SharedTile<Step, kRows, Problem::kMajorA>;
  using B = SharedTile<Step, kCols, Problem::kMajorB>;
  using LoaderA = TileLoader<A, 1, kIsGrouped ? kRowsPerGroupedBox : kLiveGranule>;
  using LoaderB = TileLoader<B, kClusterSize, Problem::kIsTransposed ? kWidthGranule : kCols / kClusterSize>;
  using Tiles = Stages<A, B, kBytesLeft>;

 public:
  using Cursor = Tiles::Cursor;

  // The result's map is left to whoever stores it.
  static TensorMaps<Problem> map_operands(const Problem& problem) {
    return {LoaderA::map(problem.a), LoaderB::map(problem.b), {}};
  }

  ARCWELD_DEVICE void init_barriers(int reading_warps) { ring_.init_barriers(reading_warps); }

  ARCWELD_DEVICE static int steps(const Tile& tile) { return ceil_div(tile.k_size - first_k(tile), Step::kK); }

  ARCWELD_DEVICE void load(const TensorMaps<Problem>& maps, const Tile& tile, Cursor& cursor) {
    const int rows = kIsGrouped ? kRows : live_part(tile.row_end - tile.row, kRows);
    int cols = Problem::kIsTransposed ? round_up(tile.group.rows(), kWidthGranule) : kCols;
    if constexpr (!kIsGrouped && B::kIsMNMajor) cols = live_part(tile.col_end - tile.col, kCols);
    for (int offset = first_k(tile); offset < tile.k_size; offset += Step::kK, cursor.advance()) {
      gpu::Barrier& landed = ring_.acquire(cursor, (rows + cols) * kSwizzleBytes);
      const int k = tile.k_start + offset;
      LoaderA::load(stages_.a[cursor.stage], maps.a, tile.group, tile.row, rows, k, 0, landed);
      if (tile.is_folded) {
        LoaderB::load_alone(stages_.b[cursor.stage], maps.b, tile.group, tile.col, k, landed);
      } else {
        LoaderB::load(stages_.b[cursor.stage], maps.b, tile.group, tile.col, cols, k,
                      kClusterSize > 1 ? gpu::rank_in_cluster() : 0, landed);
      }
    }
  }

  ARCWELD_DEVICE void drain(Cursor cursor) { ring_.drain(cursor); }

  // Sums a tile's rows from `first_row` on, and calls `on_issued()` once its last wgmmas have started. It keeps one
  // k-step in flight while it does a piece of the `chore`, and waits for the next stage. It finishes the chore.
  template <class Acc, class Chore, class OnIssued>
  ARCWELD_DEVICE void multiply(Acc& acc, int steps, int first_row, Cursor& cursor, Chore&& chore,
                               const OnIssued& on_issued) {
    int previous = stages_.template issue_step<Element, false>(acc, first_row, ring_, cursor);
#pragma unroll 1
    for (int step = 1; step < steps || !chore.is_done(); ++step) {
      if (step < steps) {
        const int current = stages_.template issue_step<Element, true>(acc, first_row, ring_, cursor);
        gpu::wgmma_await<1>();
        ring_.release(previous);
        previous = current;
      }
      if (!chore.is_done()) chore.do_piece();
    }
    on_issued();
    await_mma(acc);
    ring_.release(previous);
  }

 private:
  // Boxes past the end are left out. TMA takes so long to fill one with zeros that the tensor cores would wait for it.
  ARCWELD_DEVICE static int live_part(int live, int most) { return round_up(min(max(live, 0), most), kLiveGranule); }

  // An empty sum takes one k-step outside the operands, where TMA reads zeros. Clearing the accumulator on a branch
  // instead makes the compiler keep two of them.
  ARCWELD_DEVICE static int first_k(const Tile& tile) { return tile.k_size == 0 ? -Step::kK : 0; }

  Tiles stages_;
  Ring<Tiles::kCount, kClusterSize> ring_;
};

}  // namespace arcweld::gemm::sm90
