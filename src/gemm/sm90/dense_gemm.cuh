// Hopper's dense GEMM: warp-specialised, on TMA and wgmma, with a row epilogue.
//
// A block owns one tile at a time. Its producer thread loads the tile's rows of A and, in a cluster, half of B for both
// blocks. Each consumer warpgroup owns the accumulators of 64 rows. With the large tile the grid is persistent, and a
// dispatcher thread claims the cluster's jobs.
#pragma once

#include "gemm/schedulers/tile_order.cuh"
#include "gemm/sm90/deferred_rows.cuh"
#include "gemm/sm90/job_queue.cuh"
#include "gemm/sm90/stages.cuh"
#include "gemm/sm90/tile_loader.cuh"

namespace arcweld::gemm::sm90 {

// All that follows from a tile. The ring gets the shared memory that the rest leaves.
template <TileShape kTile, Major kMajorB>
struct DenseConfig {
  static constexpr int kStripRows = 64;
  static constexpr int kM = kTile.m;
  static constexpr int kN = kTile.n;
  static constexpr int kCluster = kTile.cluster;
  static constexpr int kConsumerWarps = kM / kWarpRows;
  static constexpr int kThreads = gpu::kWarpgroupSize + kConsumerWarps * gpu::kWarpSize;
  static constexpr bool kIsPersistent = kTile == kLargeTile;
  static constexpr int kBlocksPerSm = kM == kStripRows ? 2 : 1;

  using Order = TileOrder<kTile>;
  using Step = KStep<sizeof(std::uint16_t)>;
  using A = SharedTile<Step, kM, Major::kK>;
  using B = SharedTile<Step, kN, kMajorB>;
  using LoaderA = TileLoader<A, 1, kStripRows>;
  using LoaderB = TileLoader<B, kCluster>;
  using Tiles = Stages<A, B, bytes_left(kHopperSmBytes, kBlocksPerSm, kConsumerWarps * sizeof(WarpRows<kN>))>;
};

// `DenseOperands` as the kernel takes them.
struct DenseProblem {
  CUtensorMap a[kMostTerms];
  CUtensorMap b[kMostWeights];  // By term, then by part.
  int term_steps[kMostTerms];
  int term_count;
  int steps;
  int rows;
  int box_rows;  // Of A. With few rows a box has no more, since TMA is slow to fill one with zeros.
  Parts parts;
  std::array<const void*, kMostParts> biases;
  bool has_bias;

  ARCWELD_DEVICE void prefetch_maps() const {
    gpu::prefetch_tensor_map(a[0]);
    for (int part = 0; part < parts.count; ++part) gpu::prefetch_tensor_map(b[part]);
  }
};

template <class Config>
class DenseBlock {
 public:
  static constexpr bool kIsPersistent = Config::kIsPersistent;
  static constexpr bool kGathers = false;
  static constexpr int kClusterSize = Config::kCluster;
  using Order = Config::Order;
  using Queue = JobQueue<1 + Config::kConsumerWarps>;

  ARCWELD_DEVICE void init_barriers() {
    ring_.init_barriers(Config::kConsumerWarps);
    if constexpr (Config::kIsPersistent) queue_.init_barriers();
  }

  ARCWELD_DEVICE Queue& queue() { return queue_; }

  ARCWELD_DEVICE void produce(const DenseProblem& problem, const Order& order) {
    Cursor cursor = Cursor::of_producer();
    for_each_job<false>(order, [&](int job) { load_tile(problem, order.corner(job, rank()), cursor); });
    ring_.drain(cursor);
  }

  template <RowEpilogue Epilogue>
  ARCWELD_DEVICE void consume(ConsumerWarp warp, const DenseProblem& problem, const Order& order,
                              const Epilogue& epilogue) {
    using Element = Epilogue::Element;
    // From `warp.consumer`, ptxas would work the offset out again at every k-step.
    const int strip = warp.index * kWarpRows / Config::kStripRows;
    const int first_row = strip * Config::kStripRows;
    DeferredRows<kN, Epilogue> rows(staging_[warp.index], problem.parts, problem.rows, epilogue);
    Cursor cursor;
    for_each_job<true>(order, [&](int job) __attribute__((always_inline)) {
      Acc acc;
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
      if constexpr (Config::kIsPersistent) {
        // The warpgroups' passes alternate, so that one of them keeps the tensor cores busy.
        rows.run([&](int pass) __attribute__((always_inline)) {
          multiply_until((2 * pass + 2 + strip) * problem.steps / (2 * rows.kPasses + 2));
        });
      }
      multiply_until(problem.steps);
      const GridPlace corner = order.corner(gpu::computed_here(job), rank());
      rows.aim_at(corner.row + warp.index * kWarpRows, corner.col);
      await_mma(acc);
      ring_.release(previous);
      if (problem.has_bias) add_bias<Element>(acc, problem, corner.col);
      rows.hold(acc);
    });
    rows.finish();
  }

 protected:
  static constexpr int kN = Config::kN;
  static constexpr int kStepK = Config::Step::kK;
  using LoaderA = Config::LoaderA;
  using LoaderB = Config::LoaderB;
  using Tiles = Config::Tiles;
  using Cursor = Tiles::Cursor;
  using Acc = Accumulator<1, kN>;

  ARCWELD_DEVICE static int rank() { return Config::kCluster > 1 ? gpu::rank_in_cluster() : 0; }

  template <bool kWholeWarp, class Visit>
  ARCWELD_DEVICE void for_each_job(const Order& order, const Visit& visit) {
    if constexpr (Config::kIsPersistent) {
      queue_.template for_each_job<kWholeWarp>(order.count(), visit);
    } else {
      visit(gpu::block_index() / Config::kCluster);
    }
  }

  ARCWELD_DEVICE static int cols_of_live_boxes(const Parts& parts, int col) {
    int cols = 0;
#pragma unroll
    for (int offset = 0; offset < kN; offset += LoaderB::kPerBox) {
      if (parts.locate<kN>(col, offset).is_live) cols += LoaderB::kPerBox;
    }
    return cols;
  }

  // A box that lies wholly outside the result is left out, and its accumulators mean nothing.
  ARCWELD_DEVICE void load_tile(const DenseProblem& problem, GridPlace corner, Cursor& cursor) {
    const auto [row, col] = corner;
    constexpr int kStrips = Config::kM / Config::kStripRows;
    constexpr int kBoxN = LoaderB::kPerBox;
    constexpr int kOwnBoxes = kN / kBoxN / Config::kCluster;
    const int strips = min(kStrips, ceil_div(max(problem.rows - row, 0), Config::kStripRows));
    const int lines = strips * problem.box_rows + cols_of_live_boxes(problem.parts, col);
    const int own_offset = rank() * kOwnBoxes * kBoxN;
    const Column own = problem.parts.locate<kN>(col, own_offset);
    const int own_cols = problem.parts.widths[own.part] - own.in_part;

    for (int term = 0; term < problem.term_count; ++term) {
      const CUtensorMap* b = &problem.b[term * problem.parts.count + own.part];
      for (int k = 0; k < problem.term_steps[term] * kStepK; k += kStepK, cursor.advance()) {
        gpu::Barrier& landed = ring_.acquire(cursor, lines * kSwizzleBytes);
#pragma unroll
        for (int first = 0; first < Config::kM; first += Config::kStripRows) {
          const gpu::GlobalBox<2> box{&problem.a[term], {k, row + first}};
          if (first < strips * Config::kStripRows) LoaderA::load_box(stages_.a[cursor.stage], first, box, landed);
        }
#pragma unroll
        for (int first = 0; first < kOwnBoxes * kBoxN; first += kBoxN) {
          if (first >= own_cols) break;
          const int n = own.in_part + first;
          const auto box = LoaderB::kIsMNMajor ? gpu::GlobalBox<2>{b, {n, k}} : gpu::GlobalBox<2>{b, {k, n}};
          LoaderB::load_box(stages_.b[cursor.stage], own_offset + first, box, landed);
        }
      }
    }
  }

  // Ahead of the rounding. The halves of a tile may be of different parts.
  template <class Element>
  ARCWELD_DEVICE static void add_bias(Acc& acc, const DenseProblem& problem, int col) {
    constexpr int kPacksPerHalf = kN / 2 / kPackSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Column first = problem.parts.locate<kN>(col, half * kN / 2);
      const auto* bias = static_cast<const Element*>(problem.biases[first.part]);
      if (bias == nullptr) continue;
      const int last = problem.parts.widths[first.part] - kPackSize;
#pragma unroll
      for (int pack = 0; pack < kPacksPerHalf; ++pack) {
        const int n = min(first.in_part + pack * kPackSize, last) + Acc::first_col();
        const auto pair = *reinterpret_cast<const gpu::Pack<Element, 2>*>(bias + n);
#pragma unroll
        for (int i = 0; i < 4; ++i) acc.at(i / 2, 2 * (half * kPacksPerHalf + pack) + i % 2) += pair[i % 2];
      }
    }
  }

  Tiles stages_;
  WarpRows<kN> staging_[Config::kConsumerWarps];
  Ring<Tiles::kCount, kClusterSize> ring_;
  Queue queue_;
};

template <class Config, RowEpilogue Epilogue>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    dense_gemm_kernel(const __grid_constant__ DenseProblem problem,
                      const __grid_constant__ typename Config::Order order, const __grid_constant__ Epilogue epilogue,
                      unsigned* job_claims) {
  run_block<DenseBlock<Config>>(problem, order, epilogue, job_claims);
}

// A memset would break the chain of PDL.
template <class Word>
__global__ void clear_kernel(Word* word) {
  gpu::await_previous_kernel();
  *word = 0;
}

template <class Config>
DenseProblem make_problem(const DenseOperands& operands) {
  constexpr int kStepK = Config::Step::kK;
  const Parts& parts = operands.parts;
  DenseProblem problem{.term_count = operands.term_count,
                       .rows = operands.rows(),
                       .box_rows = std::min(operands.rows(), int{Config::kStripRows}),
                       .parts = parts,
                       .biases = operands.biases,
                       .has_bias = operands.biases != decltype(operands.biases){}};
  for (int term = 0; term < operands.term_count; ++term) {
    const auto& [a, b] = operands.terms[term];
    problem.a[term] = gpu::make_tensor_map(a, problem.box_rows);
    for (int part = 0; part < parts.count; ++part)
      problem.b[term * parts.count + part] = Config::LoaderB::map(b[part]).map;
    problem.term_steps[term] = ceil_div(a.cols, kStepK);
    problem.steps += problem.term_steps[term];
  }
  return problem;
}

template <class Config, class Kernel, class Problem, RowEpilogue Epilogue>
void launch_jobs(const gpu::Stream& stream, Kernel kernel, const Problem& problem, const Epilogue& epilogue,
                 unsigned* job_claims) {
  const typename Config::Order order(problem.rows, problem.parts.tiles(Config::kN), problem.steps * Config::Step::kK);
  int64_t clusters = order.most_jobs();
  if constexpr (Config::kIsPersistent) {
    const int workers = gpu::multiprocessor_count(stream.device()) / Config::kCluster;
    // `JobQueue` deals the first ones unclaimed.
    if (clusters > int64_t{2} * workers) stream.launch(clear_kernel<unsigned>, {.blocks = 1, .threads = 1}, job_claims);
    clusters = std::min<int64_t>(clusters, workers);
  }
  const gpu::Grid grid{.blocks = clusters * Config::kCluster,
                       .threads = Config::kThreads,
                       .shared_bytes = sizeof(DenseBlock<Config>),
                       .cluster = Config::kCluster > 1 ? Config::kCluster : 0};
  stream.launch(kernel, grid, problem, order, epilogue, job_claims);
}

// Only the large tile takes paired parts, or uses `job_claims`, a word of device memory.
template <TileShape kTile, Major kMajorB, RowEpilogue Epilogue>
void launch_dense_gemm(const gpu::Stream& stream, const DenseOperands& operands, const Epilogue& epilogue,
                       unsigned* job_claims) {
  using Config = DenseConfig<kTile, kMajorB>;
  launch_jobs<Config>(stream, dense_gemm_kernel<Config, Epilogue>, make_problem<Config>(operands), epilogue,
                      job_claims);
}

}  // namespace arcweld::gemm::sm90
