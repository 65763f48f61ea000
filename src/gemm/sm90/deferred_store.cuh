// Stores a consumer's tile while it multiplies the next.
//
// Rounding frees the accumulators, and takes half as many registers. So the tensor cores wait only for that, and the
// tile leaves in boxes of 64 by 64, one after each k-step of the next. A consumer's four warps fill a box
// together, and one thread sends it. They alternate between two boxes.
#pragma once

#include "gemm/epilogues/epilogue.cuh"
#include "gemm/sm90/store.cuh"

namespace arcweld::gemm::sm90 {

struct alignas(1024) ConsumerStaging {
  using Box = StagedBox<64>;

  Box boxes[2][kConsumers];
};

// An epilogue that combines both consumers' rounded accumulators. All their threads call `read_staged`, with a box of
// each. The tile is stored too, if `stores_tile`.
template <class Epilogue>
concept ReadsStaging = OutputIsOneOf<Epilogue, Output::kStaged> &&
                       requires(const Epilogue epilogue, const Tile tile, int first_col, ConsumerStaging::Box box) {
                         epilogue.read_staged(tile, first_col, box, box);
                         { epilogue.stores_tile } -> std::convertible_to<bool>;
                       };

template <class Epilogue>
ARCWELD_INLINE bool stores_tile(const Epilogue& epilogue) {
  if constexpr (ReadsStaging<Epilogue>) return epilogue.stores_tile;
  return kHasOutput<Epilogue>;
}

// A thread's part, in registers.
template <class Problem, int kCols, class Epilogue>
class DeferredStore {
 public:
  using Map = Mapped<decltype(Problem::out)>;

  ARCWELD_DEVICE DeferredStore(ConsumerStaging& staging, int consumer, const Map& map, const Epilogue& epilogue)
      : staging_(staging), consumer_(consumer), map_(map), epilogue_(epilogue) {}

  // The tile before has been sent.
  template <int kCount>
  ARCWELD_DEVICE void hold(const Tile& tile, const float (&acc)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      squares_[i / 4][i % 4] = gpu::pack_pair<typename Problem::Result>(acc[2 * i], acc[2 * i + 1]);
    }
    tile_ = tile;
    next_col_ = 0;
    end_col_ = 2 * kCount;
  }

  [[nodiscard]] ARCWELD_DEVICE bool is_done() const { return next_col_ >= end_col_; }

  // Sends a box. The barrier both shows that it is full, and that the other has been read and may be filled next.
  ARCWELD_DEVICE void do_piece() {
    auto& boxes = staging_.boxes[side_];
#pragma unroll
    for (int col = 0; col < kCols; col += gpu::kBoxCols) {
      if (col == next_col_) fill(boxes[consumer_], col);
    }
    gpu::publish_shared_to_tma();
    if (is_sender()) gpu::await_tma_store_reads<0>();
    if constexpr (ReadsStaging<Epilogue>) {
      gpu::named_sync<kConsumers * gpu::kWarpgroupSize>(kFirstBarrier);
    } else {
      gpu::named_sync<gpu::kWarpgroupSize>(kFirstBarrier + consumer_);
    }
    if (is_sender() && stores_tile(epilogue_)) {
      gpu::tma_store(box_at<kTransposed>(map_, tile_.group, tile_.row, tile_.col + next_col_), &boxes[consumer_]);
    }
    if constexpr (ReadsStaging<Epilogue>) epilogue_.read_staged(tile_, next_col_, boxes[0], boxes[1]);
    __syncwarp();
    next_col_ += gpu::kBoxCols;
    side_ ^= 1;
  }

  // Shared memory must outlive the stores that read it.
  ARCWELD_DEVICE void finish() {
#pragma unroll 1
    while (!is_done()) do_piece();
    if (is_sender()) gpu::await_tma_store_reads<0>();
  }

 private:
  using Box = ConsumerStaging::Box;
  static constexpr bool kTransposed = Problem::kIsTransposed;
  static constexpr int kSquareSize = 16;
  static constexpr int kFirstBarrier = 1;

  ARCWELD_DEVICE static bool is_sender() { return gpu::thread_index() % gpu::kWarpgroupSize == 0; }

  // A lane gives the address of one line of one quarter of a square.
  ARCWELD_DEVICE void fill(Box& box, int first_col) const {
    const int line = gpu::lane_index() % 8;
    const int eighth_down = 2 * gpu::warp_index_in_group() + gpu::lane_index() / 8 % 2;
#pragma unroll
    for (int col = 0; col < gpu::kBoxCols; col += kSquareSize) {
      const int eighth_across = col / 8 + gpu::lane_index() / 16;
      uint4& unit =
          kTransposed ? box.at(8 * eighth_across + line, eighth_down) : box.at(8 * eighth_down + line, eighth_across);
      gpu::store_matrices<kTransposed>(&unit, squares_[(first_col + col) / kSquareSize]);
    }
  }

  ConsumerStaging& staging_;
  int consumer_;
  const Map& map_;
  const Epilogue& epilogue_;

  // Across a warp, each is 16 rows by 16 columns in pairs: the upper left quarter, the lower left, and the right two.
  uint32_t squares_[kCols / kSquareSize][4] = {};
  Tile tile_{};
  int next_col_ = 0;
  int end_col_ = 0;
  int side_ = 0;
};

}  // namespace arcweld::gemm::sm90
