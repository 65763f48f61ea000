// Hopper's dense GEMM: warp-specialised, on TMA and wgmma, with a row epilogue.
//
// A block owns one tile at a time. Its producer thread loads the tile's rows of A and, in a cluster, half of B for both
// blocks. Each consumer warpgroup owns the accumulators of 64 rows. With the large tile the grid is persistent, and a
// dispatcher thread claims the cluster's jobs.
#pragma once

#include "gemm/dense_tiles.h"
#include "gemm/schedulers/tile_scheduler.cuh"
#include "gemm/sm90/deferred_rows.cuh"
#include "gemm/sm90/job_queue.cuh"
#include "gemm/sm90/ring.cuh"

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

  using StageA = SharedTile<DenseOperands::Bits, kM, Major::kK, 1, kStripRows>;
  using StageB = SharedTile<DenseOperands::Bits, kN, kMajorB, kCluster>;

  static constexpr int kSmBytes = 228 << 10;
  static constexpr int kOtherBytes = 2 << 10;  // CUDA's own for each block, and the barriers.
  static constexpr int kStages = (kSmBytes / kBlocksPerSm - kOtherBytes - kConsumerWarps * sizeof(WarpRows<kN>)) /
                                 (sizeof(StageA) + sizeof(StageB));

  // For `TileScheduler`, whose tile is a cluster's.
  static constexpr int kTileM = kCluster * kM;
  static constexpr int kTileN = kN;
  static constexpr int kInterleave = 1;
};

// A job is one tile for each block of a cluster.
template <class Config>
class TileOrder : public TileScheduler<Config> {
 public:
  using TileScheduler<Config>::TileScheduler;

  [[nodiscard]] ARCWELD_DEVICE int jobs() const { return row_tiles() * this->col_tiles_; }

  [[nodiscard]] ARCWELD_DEVICE GridPlace corner(int job, int rank) const {
    const GridPlace place = place_in_bands(job, row_tiles(), this->col_tiles_, min(this->band_, row_tiles()));
    return {place.row * Config::kTileM + rank * Config::kM, place.col * Config::kTileN};
  }

 private:
  [[nodiscard]] ARCWELD_DEVICE int row_tiles() const { return ceil_div(this->rows_.bound, Config::kTileM); }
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
};

template <class Config>
class DenseBlock {
 public:
  using Order = TileOrder<Config>;

  ARCWELD_DEVICE void init_barriers() {
    ring_.init_barriers(Config::kConsumerWarps);
    if constexpr (Config::kIsPersistent) queue_.init_barriers();
  }

  ARCWELD_DEVICE void dispatch(const Order& order, unsigned* job_claims) {
    if (rank() == 0) queue_.dispatch(order.jobs(), job_claims);
  }

  ARCWELD_DEVICE void produce(const DenseProblem& problem, const Order& order) {
    Cursor cursor = Stages::kProducerStart;
    for_each_job<false>(order, [&](int job) { load_tile(problem, order.corner(job, rank()), cursor); });
    ring_.drain(cursor);
  }

  template <RowEpilogue Epilogue>
  ARCWELD_DEVICE void consume(int warp, const DenseProblem& problem, const Order& order, const Epilogue& epilogue) {
    using Element = Epilogue::Element;
    const int strip = warp * kWarpRows / Config::kStripRows;
    DeferredRows<kN, Epilogue> rows(staging_[warp], problem.parts, problem.rows, epilogue);
    Cursor cursor;
    for_each_job<true>(order, [&](int job) __attribute__((always_inline)) {
      Accumulators accumulators;
      int previous = issue_step<Element, false>(accumulators, strip, cursor);
      int step = 1;
      const auto multiply_until = [&](int end) __attribute__((always_inline)) {
#pragma unroll 1
        for (; step < end; ++step) {
          const int current = issue_step<Element, true>(accumulators, strip, cursor);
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
      rows.aim_at(corner.row + warp * kWarpRows, corner.col);
      gpu::wgmma_await<0>();
      gpu::pin_registers(accumulators.strips[0]);
      ring_.release(previous);
      if (problem.has_bias) add_bias<Element>(accumulators, problem, corner.col);
      rows.hold(accumulators);
    });
    rows.finish();
  }

 private:
  static constexpr int kN = Config::kN;
  using StageA = Config::StageA;
  using StageB = Config::StageB;
  using Stages = Ring<Config::kStages, Config::kCluster>;
  using Cursor = Stages::Cursor;
  using Accumulators = Accumulator<1, kN>;

  ARCWELD_DEVICE static int rank() { return Config::kCluster > 1 ? gpu::rank_in_cluster() : 0; }

  template <bool kWholeWarp, class Visit>
  ARCWELD_DEVICE void for_each_job(const Order& order, const Visit& visit) {
    if constexpr (Config::kIsPersistent) {
      queue_.template for_each_job<kWholeWarp>(order.jobs(), visit);
    } else {
      visit(gpu::block_index() / Config::kCluster);
    }
  }

  // A box that lies wholly outside the result is left out, and its accumulators mean nothing.
  ARCWELD_DEVICE void load_tile(const DenseProblem& problem, GridPlace corner, Cursor& cursor) {
    const auto [row, col] = corner;
    constexpr int kStrips = Config::kM / Config::kStripRows;
    constexpr int kBoxN = StageB::kPerBox;
    constexpr int kOwnBoxes = kN / kBoxN / Config::kCluster;
    const int strips = min(kStrips, ceil_div(max(problem.rows - row, 0), Config::kStripRows));
    int lines = strips * problem.box_rows;
#pragma unroll
    for (int offset = 0; offset < kN; offset += kBoxN)
      lines += problem.parts.locate<kN>(col, offset).is_live ? kBoxN : 0;
    const int own_offset = rank() * kOwnBoxes * kBoxN;
    const Column own = problem.parts.locate<kN>(col, own_offset);
    const int own_cols = problem.parts.widths[own.part] - own.in_part;

    for (int term = 0; term < problem.term_count; ++term) {
      const CUtensorMap* b = &problem.b[term * problem.parts.count + own.part];
      for (int k = 0; k < problem.term_steps[term] * kStepK; k += kStepK, cursor.advance()) {
        gpu::Barrier& landed = ring_.acquire(cursor, lines * StageA::kRowBytes);
#pragma unroll
        for (int first = 0; first < Config::kM; first += Config::kStripRows) {
          const gpu::GlobalBox<2> box{&problem.a[term], {k, row + first}};
          if (first < strips * Config::kStripRows)
            gpu::tma_load(a_[cursor.stage].bytes + first * StageA::kRowBytes, box, landed);
        }
#pragma unroll
        for (int first = 0; first < kOwnBoxes * kBoxN; first += kBoxN) {
          if (first >= own_cols) break;
          const int n = own.in_part + first;
          const gpu::GlobalBox<2> box{b, {StageB::kTransposed ? n : k, StageB::kTransposed ? k : n}};
          void* const shared = b_[cursor.stage].bytes + (own_offset + first) * StageB::kRowBytes;
          if constexpr (Config::kCluster > 1) {
            gpu::tma_multicast<Config::kCluster>(shared, box, landed);
          } else {
            gpu::tma_load(shared, box, landed);
          }
        }
      }
    }
  }

  // Starts the wgmmas of the next stage, and returns that stage.
  template <class Element, bool kAccumulate>
  ARCWELD_DEVICE int issue_step(Accumulators& accumulators, int strip, Cursor& cursor) {
    const int stage = cursor.stage;
    ring_.await_full(cursor);
    const uint64_t a = StageA::advance(a_[stage].descriptor(), strip * Config::kStripRows, 0);
    const uint64_t b = b_[stage].descriptor();
    gpu::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kStepK; k += kMmaK) {
      gpu::wgmma<Element, false, StageB::kTransposed>(accumulators.strips[0], StageA::advance(a, 0, k),
                                                      StageB::advance(b, 0, k), kAccumulate || k > 0);
    }
    gpu::wgmma_commit();
    cursor.advance();
    return stage;
  }

  // Ahead of the rounding. The halves of a tile may be of different parts.
  template <class Element>
  ARCWELD_DEVICE static void add_bias(Accumulators& accumulators, const DenseProblem& problem, int col) {
    constexpr int kPacksPerHalf = kN / 2 / kPackSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Column first = problem.parts.locate<kN>(col, half * kN / 2);
      const auto* bias = static_cast<const Element*>(problem.biases[first.part]);
      if (bias == nullptr) continue;
      const int last = problem.parts.widths[first.part] - kPackSize;
#pragma unroll
      for (int pack = 0; pack < kPacksPerHalf; ++pack) {
        const int n = min(first.in_part + pack * kPackSize, last) + Accumulators::first_col();
        const auto pair = *reinterpret_cast<const gpu::Pack<Element, 2>*>(bias + n);
#pragma unroll
        for (int i = 0; i < 4; ++i) accumulators.at(i / 2, 2 * (half * kPacksPerHalf + pack) + i % 2) += pair[i % 2];
      }
    }
  }

  StageA a_[Config::kStages];
  StageB b_[Config::kStages];
  WarpRows<kN> staging_[Config::kConsumerWarps];
  Stages ring_;
  JobQueue<1 + Config::kConsumerWarps> queue_;
};

template <class Config, RowEpilogue Epilogue>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    dense_gemm_kernel(const __grid_constant__ DenseProblem problem, const __grid_constant__ TileOrder<Config> order,
                      const __grid_constant__ Epilogue epilogue, unsigned* job_claims) {
  constexpr int kProducerWarps = gpu::kWarpgroupSize / gpu::kWarpSize;
  // A thread starts with 168 registers, and the producers give up what the consumers take.
  constexpr int kConsumerRegisters = 232;
  constexpr int kProducerRegisters = 168 - 2 * (kConsumerRegisters - 168);

  auto& block = gpu::dynamic_shared<DenseBlock<Config>>();
  if (gpu::thread_index() == 0) {
    gpu::prefetch_tensor_map(problem.a[0]);
    for (int part = 0; part < problem.parts.count; ++part) gpu::prefetch_tensor_map(problem.b[part]);
    block.init_barriers();
  }
  if constexpr (Config::kCluster > 1) {
    gpu::publish_barriers_to_cluster();
  } else {
    gpu::publish_shared_to_tma();
    __syncthreads();
  }
  gpu::await_previous_kernel();

  const int warp = gpu::uniform_warp_index();
  if (warp < kProducerWarps) {
    if constexpr (Config::kIsPersistent) gpu::shrink_registers<kProducerRegisters>();
    if (warp == 0 && gpu::elect_one()) block.produce(problem, order);
    if (Config::kIsPersistent && warp == 1 && gpu::elect_one()) block.dispatch(order, job_claims);
  } else {
    if constexpr (Config::kIsPersistent) gpu::grow_registers<kConsumerRegisters>();
    block.consume(warp - kProducerWarps, problem, order, epilogue);
  }
}

// A memset would break the chain of PDL.
template <class Word>
__global__ void clear_kernel(Word* word) {
  gpu::await_previous_kernel();
  *word = 0;
}

// Only the large tile takes paired parts, or uses `job_claims`, a word of device memory.
template <TileShape kTile, Major kMajorB, RowEpilogue Epilogue>
void launch_dense_gemm(const gpu::Stream& stream, const DenseOperands& operands, const Epilogue& epilogue,
                       unsigned* job_claims) {
  using Config = DenseConfig<kTile, kMajorB>;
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
      problem.b[term * parts.count + part] = Config::StageB::map(b[part]).map;
    problem.term_steps[term] = ceil_div(a.cols, kStepK);
    problem.steps += problem.term_steps[term];
  }

  const TileOrder<Config> order({problem.rows}, parts.tiles(kTile.n) * kTile.n, {problem.steps * kStepK});
  int64_t clusters = order.most_jobs();
  if constexpr (Config::kIsPersistent) {
    const int workers = gpu::multiprocessor_count(stream.device()) / kTile.cluster;
    // `JobQueue` deals the first ones unclaimed.
    if (clusters > int64_t{2} * workers) stream.launch(clear_kernel<unsigned>, {.blocks = 1, .threads = 1}, job_claims);
    clusters = std::min<int64_t>(clusters, workers);
  }
  const gpu::Grid grid{.blocks = clusters * kTile.cluster,
                       .threads = Config::kThreads,
                       .shared_bytes = sizeof(DenseBlock<Config>),
                       .cluster = kTile.cluster > 1 ? kTile.cluster : 0};
  stream.launch(dense_gemm_kernel<Config, Epilogue>, grid, problem, order, epilogue, job_claims);
}

}  // namespace arcweld::gemm::sm90
