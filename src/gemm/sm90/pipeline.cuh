// Both ends of a ring of stages, for any of problems.cuh's GEMMs: loading a tile's k-steps, and multiplying them.
#pragma once

#include "gemm/problems.cuh"
#include "gemm/sm90/gathering_ring.cuh"
#include "gemm/sm90/row_gather.cuh"
#include "gemm/sm90/stages.cuh"
#include "gemm/sm90/tile_loader.cuh"

namespace arcweld::gemm::sm90 {

struct NoChore {
  template <class MultiplyUntil>
  ARCWELD_DEVICE static void run(int /*steps*/, const MultiplyUntil& /*multiply_until*/) {}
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
  using LoaderB = TileLoader<B, kClusterSize, kHasNarrowTiles<Problem> ? kWidthGranule : kCols / kClusterSize>;
  using Tiles = Stages<A, B, kBytesLeft>;

 public:
  static constexpr bool kGathers = kIsGathered<decltype(Problem::a)>;
  using Cursor = Tiles::Cursor;

  // The result's map is left to whoever stores it.
  static TensorMaps<Problem> map_operands(const Problem& problem) {
    return {LoaderA::map(problem.a), LoaderB::map(problem.b), {}};
  }

  ARCWELD_DEVICE void init_barriers(int reading_warps) { ring_.init_barriers(reading_warps); }

  ARCWELD_DEVICE static int steps(const Tile& tile) { return ceil_div(tile.k_size - first_k(tile), Step::kK); }

  ARCWELD_DEVICE void load(const TensorMaps<Problem>& maps, const Tile& tile, Cursor& cursor) {
    const int rows = kIsGrouped ? kRows : live_part(tile.row_end - tile.row, kRows);
    int cols = kHasNarrowTiles<Problem> ? round_up(tile.group.rows(), kWidthGranule) : kCols;
    if constexpr (!kIsGrouped && B::kIsMNMajor) cols = live_part(tile.col_end - tile.col, kCols);
    for (int offset = first_k(tile); offset < tile.k_size; offset += Step::kK, cursor.advance()) {
      gpu::Barrier& landed = ring_.acquire(cursor, ((kGathers ? 0 : rows) + cols) * kSwizzleBytes);
      const int k = tile.k_start + offset;
      if constexpr (!kGathers) LoaderA::load(stages_.a[cursor.stage], maps.a, tile.group, tile.row, rows, k, 0, landed);
      if (tile.is_folded) {
        LoaderB::load_alone(stages_.b[cursor.stage], maps.b, tile.group, tile.col, k, landed);
      } else {
        LoaderB::load(stages_.b[cursor.stage], maps.b, tile.group, tile.col, cols, k,
                      kClusterSize > 1 ? gpu::rank_in_cluster() : 0, landed);
      }
      if constexpr (kGathers) ring_.publish_previous(cursor);
    }
  }

  // A gatherer warp's part of what `load` leaves out.
  ARCWELD_DEVICE void gather(int warp, const TensorMaps<Problem>& maps, const Tile& tile, Cursor& cursor) {
    const RowGather<A, const Element> rows(maps.a, tile, warp);
    constexpr int kBatch = decltype(rows)::kBatch;
    auto sources = rows.load_sources(first_k(tile));
#pragma unroll 1
    for (int k = first_k(tile); k < tile.k_size; k += kBatch * Step::kK) {
      const auto next = rows.load_sources(k + kBatch * Step::kK);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (k + i * Step::kK >= tile.k_size) return;
        ring_.gather(cursor, [&] { rows.copy(stages_.a[cursor.stage], sources[i]); });
        cursor.advance();
      }
      sources = next;
    }
  }

  // After the producer's last `load`, and after a gatherer's last `gather`.
  ARCWELD_DEVICE void drain(Cursor cursor) {
    if constexpr (kGathers) ring_.publish_previous(cursor);
    ring_.drain(cursor);
  }
  ARCWELD_DEVICE void drain_gathers(Cursor cursor) { ring_.drain(cursor); }

  // Sums a tile's rows from `first_row` on, and calls `on_issued()` once its last wgmmas have started. The `chore` runs
  // between the k-steps, with one of them in flight: it says how many to start before each of its pieces.
  template <class Acc, class Chore, class OnIssued>
  ARCWELD_DEVICE void multiply(Acc& acc, int steps, int first_row, Cursor& cursor, Chore&& chore,
                               const OnIssued& on_issued) {
    int previous = stages_.template issue_step<Element, false>(acc, first_row, ring_, cursor);
    int step = 1;
    const auto multiply_until = [&](int end) __attribute__((always_inline)) {
#pragma unroll 1
      for (; step < end; ++step) {
        const int current = stages_.template issue_step<Element, true>(acc, first_row, ring_, cursor);
        gpu::wgmma_await<1>();
        ring_.release(previous);
        previous = current;
      }
    };
    chore.run(steps, multiply_until);
    multiply_until(steps);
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
  std::conditional_t<kGathers, GatheringRing<Tiles::kCount, kClusterSize>, Ring<Tiles::kCount, kClusterSize>> ring_;
};

}  // namespace arcweld::gemm::sm90
