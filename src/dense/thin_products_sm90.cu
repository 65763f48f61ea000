// The adapters' backward, in one pass over the wide matrix.
//
// A job is a run of the wide matrix's columns and a window of ranks, and a block owns one split of a job's rows. Its
// warpgroup sums wide^T * thin over those rows in registers. For each tile of rows it also sums wide * lora_b over its
// columns. Both are partial sums, which a second kernel adds up in a fixed order.
#include <algorithm>

#include "cuda/tensor_map.cuh"
#include "dense/thin_products.h"
#include "gemm/sm90/matrix_mma.cuh"
#include "gemm/sm90/ring.cuh"

namespace arcweld::dense {
namespace {

using gemm::sm90::kMatrixRows;
using gemm::sm90::kPanelCols;
using Panel = gemm::sm90::SharedMatrix<kPanelCols>;

constexpr int kConsumerWarps = gpu::kWarpsPerWarpgroup;
constexpr int kStagePanels = 2;
constexpr int kStageCols = kStagePanels * kPanelCols;
constexpr int kWideStages = 8;
constexpr int kThinStages = 3;
constexpr int kAddingThreads = 256;

// Partial sums lie in groups of this many ranks, each as [row, rank]. Only the groups that an adapter has are written.
constexpr int kGroup = 8;

// A block's accumulators hold kCols by kWindow sums. More columns mean fewer partial sums of wide * lora_b. Without
// that product, a wider window spares the adapters that share an input a second pass.
template <bool kHasProjection>
struct Config {
  static constexpr bool kProjects = kHasProjection;
  static constexpr int kWindow = kProjects ? 32 : 64;
  static constexpr int kCols = kProjects ? 512 : 256;
  static constexpr int kPanels = kCols / kPanelCols;
  static constexpr int kGroups = kWindow / kGroup;
  using Sums = gemm::Accumulator<1, kWindow>;
};

// The jobs that go with one range of columns. A window's neighbours run beside it, and share its reads in L2.
struct Band {
  [[nodiscard]] ARCWELD_INLINE int end_job() const { return first_job + runs * windows; }
  [[nodiscard]] ARCWELD_DEVICE bool has(int group) const { return group >= first_group && group < end_group; }

  int first_col;
  int cols;
  int first_group;
  int end_group;
  int runs;
  int windows;
  int first_job;
};

template <class Shape>
struct Schedule {
  // Of wide^T * thin, at the job's first column.
  [[nodiscard]] ARCWELD_DEVICE float* gradient_part(int split, int job, int group) const {
    return gradient_parts + ((int64_t{split} * jobs + job) * Shape::kGroups + group) * Shape::kCols * kGroup;
  }

  // Of wide * lora_b, at row 0.
  [[nodiscard]] ARCWELD_DEVICE float* projection_part(int job, int group) const {
    return projection_parts + (int64_t{job} * Shape::kGroups + group) * row_tiles * kMatrixRows * kGroup;
  }

  Band bands[kMostAdapters];
  int jobs;
  int splits;
  int row_tiles;
  float* gradient_parts;
  float* projection_parts;
};

// Each band's columns have a map of their own, so that TMA gives zeros past their end.
struct Maps {
  CUtensorMap wide[kMostAdapters];
  CUtensorMap thin;
  CUtensorMap lora_b;
};

template <class Shape>
struct Shared {
  Panel wide[kWideStages][kStagePanels];
  Panel thin[kThinStages];
  Panel lora_b[Shape::kProjects ? Shape::kPanels : 1];
  gemm::sm90::Ring<kWideStages, 1> wide_ring;
  gemm::sm90::Ring<kThinStages, 1> thin_ring;
  gpu::Barrier lora_b_landed;
};

// What a block owns.
struct Share {
  template <class Shape>
  ARCWELD_DEVICE explicit Share(const Schedule<Shape>& schedule)
      : split(gpu::block_index() / schedule.jobs), job(gpu::block_index() % schedule.jobs) {
    while (job >= schedule.bands[band].end_job()) ++band;
    const Band& own = schedule.bands[band];
    first_col = (job - own.first_job) / own.windows * Shape::kCols;
    stages = ceil_div(min(own.cols - first_col, Shape::kCols), kStageCols);
    first_group = own.first_group + (job - own.first_job) % own.windows * Shape::kGroups;
    groups = own.end_group - first_group;
  }

  int split;
  int job;
  int band = 0;
  int first_col;  // In the band.
  int stages;     // For each tile of rows.
  int first_group;
  int groups;  // That are left, of which the window may hold only some.
};

template <class Shape>
ARCWELD_DEVICE void produce(Shared<Shape>& shared, const Maps& maps, const Schedule<Shape>& schedule,
                            const Share& share) {
  const int first_rank = share.first_group * kGroup;
  if constexpr (Shape::kProjects) {
    const int first_row = schedule.bands[share.band].first_col + share.first_col;
    shared.lora_b_landed.arrive_expecting(share.stages * sizeof(shared.wide[0]));
    for (int panel = 0; panel < share.stages * kStagePanels; ++panel) {
      const gpu::GlobalBox<2> box{&maps.lora_b, {first_rank, first_row + panel * kMatrixRows}};
      gpu::tma_load(&shared.lora_b[panel], box, shared.lora_b_landed);
    }
  }
  auto wide = gemm::sm90::RingCursor<kWideStages>::of_producer();
  auto thin = gemm::sm90::RingCursor<kThinStages>::of_producer();
  for (int tile = share.split; tile < schedule.row_tiles; tile += schedule.splits, thin.advance()) {
    const int row = tile * kMatrixRows;
    gpu::tma_load(&shared.thin[thin.stage], gpu::GlobalBox<2>{&maps.thin, {first_rank, row}},
                  shared.thin_ring.acquire(thin, sizeof(Panel)));
    for (int stage = 0; stage < share.stages; ++stage, wide.advance()) {
      gpu::Barrier& landed = shared.wide_ring.acquire(wide, kStagePanels * sizeof(Panel));
#pragma unroll
      for (int panel = 0; panel < kStagePanels; ++panel) {
        const int col = share.first_col + stage * kStageCols + panel * kPanelCols;
        gpu::tma_load(&shared.wide[wide.stage][panel], gpu::GlobalBox<2>{&maps.wide[share.band], {col, row}}, landed);
      }
    }
  }
}

// `part(group)` is where the accumulator's first row goes.
template <class Sums, class Part>
ARCWELD_DEVICE void store_groups(Sums& sums, int groups, const Part& part) {
#pragma unroll
  for (int group = 0; group < Sums::kCols / kGroup; ++group) {
    if (group >= groups) break;
#pragma unroll
    for (int r = 0; r < Sums::kOwnRows; ++r) {
      float* pair = part(group) + Sums::row(r) * kGroup + Sums::first_col();
      *reinterpret_cast<float2*>(pair) = {sums.at(r, 2 * group), sums.at(r, 2 * group + 1)};
    }
  }
}

template <class Shape>
ARCWELD_DEVICE void consume(Shared<Shape>& shared, const Schedule<Shape>& schedule, const Share& share) {
  using gemm::sm90::mma_add;
  typename Shape::Sums gradients[Shape::kPanels]{};
  gemm::sm90::RingCursor<kWideStages> wide;
  gemm::sm90::RingCursor<kThinStages> thin;
  if constexpr (Shape::kProjects) shared.lora_b_landed.wait(0);
  for (int tile = share.split; tile < schedule.row_tiles; tile += schedule.splits, thin.advance()) {
    typename Shape::Sums projection{};
    shared.thin_ring.await_full(thin);
#pragma unroll
    for (int first = 0; first < Shape::kPanels; first += kStagePanels) {
      if (first >= share.stages * kStagePanels) break;
      shared.wide_ring.await_full(wide);
#pragma unroll
      for (int panel = 0; panel < kStagePanels; ++panel) {
        const Panel& values = shared.wide[wide.stage][panel];
        mma_add(gradients[first + panel], transposed(values), shared.thin[thin.stage]);
        if constexpr (Shape::kProjects) mma_add(projection, values, shared.lora_b[first + panel]);
      }
      gemm::sm90::await(gradients[first], gradients[first + 1], projection);
      shared.wide_ring.release(wide.stage);
      wide.advance();
    }
    shared.thin_ring.release(thin.stage);
    if constexpr (Shape::kProjects) {
      store_groups(projection, share.groups, [&](int group) {
        return schedule.projection_part(share.job, group) + int64_t{tile} * kMatrixRows * kGroup;
      });
    }
  }
#pragma unroll
  for (int panel = 0; panel < Shape::kPanels; ++panel) {
    store_groups(gradients[panel], share.groups, [&](int group) {
      return schedule.gradient_part(share.split, share.job, group) + panel * kPanelCols * kGroup;
    });
  }
}

template <class Shape>
__global__ void __launch_bounds__(gpu::kWarpgroupSize + gpu::kWarpSize, 1)
    thin_products_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Schedule<Shape> schedule) {
  auto& shared = gpu::dynamic_shared<Shared<Shape>>();
  if (gpu::thread_index() == 0) {
    shared.wide_ring.init_barriers(kConsumerWarps);
    shared.thin_ring.init_barriers(kConsumerWarps);
    shared.lora_b_landed.init(1);
    gpu::publish_shared_to_tma();
  }
  const Share share(schedule);
  __syncthreads();
  gpu::await_previous_kernel();
  if (gpu::uniform_warp_index() < kConsumerWarps) {
    consume(shared, schedule, share);
  } else if (gpu::elect_one()) {
    produce(shared, maps, schedule, share);
  }
}

// The elements of an adapter's groups of ranks.
ARCWELD_INLINE int64_t element_count(const ThinProducts::Block& block) {
  const int groups = ceil_div(block.first_rank + block.rank, kGroup) - block.first_rank / kGroup;
  return block.gradient.data == nullptr || block.rank == 0 ? 0 : int64_t{groups} * block.cols * kGroup;
}

template <class Shape>
ARCWELD_DEVICE void add_gradient_parts(const Schedule<Shape>& schedule, const Band& band,
                                       const ThinProducts::Block& block, int64_t element) {
  const int col = static_cast<int>(element / kGroup % block.cols);
  const int lane = static_cast<int>(element % kGroup);
  const int group = block.first_rank / kGroup + static_cast<int>(element / kGroup / block.cols);
  const int rank = group * kGroup + lane - block.first_rank;
  if (rank < 0 || rank >= block.rank) return;
  const int place = group - band.first_group;
  const int job = band.first_job + col / Shape::kCols * band.windows + place / Shape::kGroups;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < schedule.splits; ++split) {
    sum += schedule.gradient_part(split, job, place % Shape::kGroups)[col % Shape::kCols * kGroup + lane];
  }
  gpu::store_float(block.gradient.data, block.gradient.dtype, block.gradient.offset(col, rank), sum * block.scale);
}

// Half of a group in one row. Where two adapters share a group, each has zeros for the other's ranks.
template <class Shape>
ARCWELD_DEVICE void add_projection_parts(const Schedule<Shape>& schedule, const Matrix<std::uint16_t>& out,
                                         int64_t piece) {
  constexpr int kPieceSize = kGroup / 2;
  const int pieces_in_row = out.cols / kPieceSize;
  const auto row = static_cast<int>(piece / pieces_in_row);
  const int col = static_cast<int>(piece % pieces_in_row) * kPieceSize;
  if (row >= out.rows) return;
  float4 sum{};
  for (const Band& band : schedule.bands) {
    if (!band.has(col / kGroup)) continue;
    const int place = col / kGroup - band.first_group;
#pragma unroll 4
    for (int job = band.first_job + place / Shape::kGroups; job < band.end_job(); job += band.windows) {
      const float* rows = schedule.projection_part(job, place % Shape::kGroups);
      const float4 part = *reinterpret_cast<const float4*>(rows + int64_t{row} * kGroup + col % kGroup);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
  }
  *reinterpret_cast<uint2*>(out.at(row, col)) = {gpu::pack_pair<gpu::BFloat16>(sum.x, sum.y),
                                                 gpu::pack_pair<gpu::BFloat16>(sum.z, sum.w)};
}

// A thread owns an element of each gradient in turn, and the threads after those own the projection.
template <class Shape>
__global__ void __launch_bounds__(kAddingThreads)
    add_parts_kernel(const __grid_constant__ ThinProducts problem, const __grid_constant__ Schedule<Shape> schedule) {
  gpu::await_previous_kernel();
  int64_t index = int64_t{gpu::block_index()} * kAddingThreads + gpu::thread_index();
  for (int adapter = 0; adapter < kMostAdapters; ++adapter) {
    const ThinProducts::Block& block = problem.blocks[adapter];
    if (index < element_count(block)) {
      return add_gradient_parts(schedule, schedule.bands[Shape::kProjects ? adapter : 0], block, index);
    }
    index -= element_count(block);
  }
  if constexpr (Shape::kProjects) add_projection_parts(schedule, problem.grad_xa, index);
}

// The fewest that keep the multiprocessors about as busy as any would. Each costs a set of partial sums.
int choose_splits(int jobs, int row_tiles, int multiprocessors) {
  constexpr int kMostWaves = 3;
  for (int waves = 1;; ++waves) {
    const int splits = std::clamp(waves * multiprocessors / std::max(jobs, 1), 1, row_tiles);
    if (waves == kMostWaves || splits == row_tiles || 8 * splits * jobs >= 7 * waves * multiprocessors) return splits;
  }
}

template <class Shape>
Schedule<Shape> schedule_of(const ThinProducts& problem, Arena& arena, const Site& site) {
  auto blocks = problem.blocks;
  if (!Shape::kProjects)
    blocks = {{{.cols = problem.wide.cols, .rank = blocks[0].rank + blocks[1].rank + blocks[2].rank}}};
  Schedule<Shape> schedule{};
  for (int index = 0; index < kMostAdapters; ++index) {
    const ThinProducts::Block& block = blocks[index];
    const int first_group = block.first_rank / kGroup;
    const int end_group = block.rank == 0 ? first_group : ceil_div(block.first_rank + block.rank, kGroup);
    schedule.bands[index] = {.first_col = block.first_col,
                             .cols = block.cols,
                             .first_group = first_group,
                             .end_group = end_group,
                             .runs = ceil_div(block.cols, Shape::kCols),
                             .windows = ceil_div(end_group - first_group, Shape::kGroups),
                             .first_job = schedule.jobs};
    schedule.jobs = schedule.bands[index].end_job();
  }
  schedule.row_tiles = ceil_div(problem.wide.rows, kMatrixRows);
  schedule.splits = choose_splits(schedule.jobs, schedule.row_tiles, gpu::multiprocessor_count(site.device));
  const int64_t ranks = int64_t{schedule.jobs} * Shape::kWindow;
  schedule.gradient_parts = arena.take<float>(ranks * schedule.splits * Shape::kCols);
  schedule.projection_parts = arena.take<float>(Shape::kProjects ? ranks * schedule.row_tiles * kMatrixRows : 0);
  return schedule;
}

template <class Shape>
void run(const ThinProducts& problem, Arena& arena, const Site& site) {
  const auto schedule = schedule_of<Shape>(problem, arena, site);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  Maps maps{.thin = gpu::make_tensor_map(problem.thin, kMatrixRows)};
  if constexpr (Shape::kProjects) maps.lora_b = gpu::make_tensor_map(problem.lora_b, kMatrixRows);
  int64_t threads = int64_t{problem.grad_xa.rows} * problem.grad_xa.cols / (kGroup / 2);
  for (int index = 0; index < kMostAdapters; ++index) {
    const Band& band = schedule.bands[index];
    threads += element_count(problem.blocks[index]);
    if (band.windows == 0) continue;
    maps.wide[index] = gpu::make_tensor_map(problem.wide.col_range(band.first_col, band.cols), kMatrixRows);
  }
  const gpu::Grid grid{.blocks = int64_t{schedule.jobs} * schedule.splits,
                       .threads = gpu::kWarpgroupSize + gpu::kWarpSize,
                       .shared_bytes = sizeof(Shared<Shape>)};
  stream.launch(thin_products_kernel<Shape>, grid, maps, schedule);
  stream.launch(add_parts_kernel<Shape>, {.blocks = ceil_div(threads, kAddingThreads), .threads = kAddingThreads},
                problem, schedule);
}

}  // namespace

void run_sm90(const ThinProducts& problem, Arena& arena, const Site& site) {
  (problem.lora_b.data == nullptr ? run<Config<false>> : run<Config<true>>)(problem, arena, site);
}

}  // namespace arcweld::dense
