// Stores a consumer's tile while it multiplies the next.
//
// Rounding frees the accumulators, and takes half as many registers. So the tensor cores wait only for that, and the
// tile leaves in boxes of 64 by 64, between the k-steps of the next. A consumer's four warps fill a box
// together, and one thread sends it. They alternate between two boxes.
#pragma once

#include "gemm/epilogues/epilogue.cuh"
#include "gemm/sm90/store.cuh"

namespace arcweld::gemm::sm90 {

struct NoInputs {};

struct alignas(1024) ConsumerStaging {
  using Box = StagedBox<64>;
  using Boxes = Box[kConsumers];

  // The consumers' threads.
  static constexpr int kReaders = kConsumers * gpu::kWarpgroupSize;
  ARCWELD_DEVICE static int reader() { return (gpu::thread_index() - gpu::kWarpgroupSize) & (kReaders - 1); }

  Boxes boxes[2];
};

// An epilogue that reads both consumers' rounded accumulators. All their threads go over each pair of boxes in
// `kPasses` passes. `load` starts a pass's reads, some k-steps ahead of the `read_staged` that takes them. The tile is
// stored too, if `stores_tile`.
template <class Epilogue>
concept ReadsStaging =
    OutputIsOneOf<Epilogue, Output::kStaged> &&
    requires(const Epilogue epilogue, const Tile tile, int first_col, int pass, ConsumerStaging::Boxes& boxes) {
      epilogue.read_staged(tile, first_col, pass, boxes, epilogue.load(tile, first_col, pass));
      requires Epilogue::kPasses > 0;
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
    // The next box is free already. Filling it now leaves the epilogue more registers.
    if constexpr (ReadsStaging<Epilogue>) fill(staging_.boxes[side_][consumer_], 0);
    tile_ = tile;
    boxes_ = ceil_div(2 * kCount, gpu::kBoxCols);
  }

  // Sends what it holds, as a chore of `Pipeline::multiply`.
  template <class MultiplyUntil>
  ARCWELD_DEVICE void run(int steps, const MultiplyUntil& multiply_until) {
#pragma unroll 1
    for (int box = 0; box < boxes_; ++box, side_ ^= 1) {
      const int col = box * gpu::kBoxCols;
      if constexpr (ReadsStaging<Epilogue>) {
        // The passes are spread over the k-steps, and the consumers' alternate, so that one keeps the tensor cores
        // busy. Both send at the same k-step: one that waited there for a later step of the other's would block the
        // ring.
        constexpr int kSlotsPerBox = 1 + kConsumers * Epilogue::kPasses;
        const auto multiply_until_slot = [&](int slot) __attribute__((always_inline)) {
          multiply_until((box * kSlotsPerBox + slot + 1) * steps / (kCols / gpu::kBoxCols * kSlotsPerBox + 1));
        };
        multiply_until_slot(0);
        send_box(col);
#pragma unroll 1
        for (int pass = 0; pass < Epilogue::kPasses; ++pass) {
          const auto inputs = epilogue_.load(tile_, col, pass);
          multiply_until_slot(1 + kConsumers * pass + consumer_);
          epilogue_.read_staged(tile_, col, pass, staging_.boxes[side_], inputs);
          __syncwarp();
        }
      } else {
        multiply_until(min(box + 2, steps));
        send_box(col);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  ARCWELD_DEVICE void finish() {
    run(0, [](int /*end*/) {});
    if (is_sender()) gpu::await_tma_store_reads<0>();
  }

 private:
  using Box = ConsumerStaging::Box;
  static constexpr bool kTransposed = Problem::kIsTransposed;
  static constexpr int kSquareSize = 16;
  static constexpr int kFirstBarrier = 1;

  ARCWELD_DEVICE static bool is_sender() { return gpu::thread_index() % gpu::kWarpgroupSize == 0; }

  // The barrier both shows that the box is full, and that the other has been read and may be filled next.
  ARCWELD_DEVICE void send_box(int first_col) {
    Box& box = staging_.boxes[side_][consumer_];
#pragma unroll
    for (int col = ReadsStaging<Epilogue> ? gpu::kBoxCols : 0; col < kCols; col += gpu::kBoxCols) {
      if (col == first_col) fill(box, col);
    }
    gpu::publish_shared_to_tma();
    if (is_sender()) gpu::await_tma_store_reads<0>();
    if constexpr (ReadsStaging<Epilogue>) {
      gpu::named_sync<ConsumerStaging::kReaders>(kFirstBarrier);
    } else {
      gpu::named_sync<gpu::kWarpgroupSize>(kFirstBarrier + consumer_);
    }
    if (is_sender() && stores_tile(epilogue_)) {
      gpu::tma_store(box_at<kTransposed>(map_, tile_.group, tile_.row, tile_.col + first_col), &box);
    }
    __syncwarp();
  }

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
  int boxes_ = 0;
  int side_ = 0;
};

}  // namespace arcweld::gemm::sm90
