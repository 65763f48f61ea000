// Plans on a GPU: a counting sort.
//
// A block owns consecutive slots, and each of its warps a run of those, with a counter for every expert in shared
// memory. The warps count their runs. A scan turns each count into the first row of that run's slots of that expert.
// Then the warps go through their runs again, in order, and hand those rows out.
//
// With several blocks, a kernel ahead leaves each block's counts in a table. Every block sums that table for itself.
#include <algorithm>
#include <cmath>

#include <cub/block/block_scan.cuh>

#include "core/divisor.h"
#include "cuda/runtime.cuh"
#include "cuda/thread.cuh"
#include "moe/plan.h"

namespace arcweld::moe {
namespace {

using gpu::kWarpSize;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLoadsInFlight = 4;
constexpr int kTableLoadsInFlight = 16;
constexpr int kMostCounters = 3 * kMostSortedExperts;

// How the slots are cut.
struct Shares {
  [[nodiscard]] ARCWELD_INLINE int block_slots() const { return runs * run_slots; }

  int blocks;
  int runs;  // In each block. The other warps only help with the scan.
  int run_slots;
  Divisor pad_to;
  int* table;  // [blocks, experts]
};

// Consecutive slots.
struct Run {
  int begin;
  int end;
};

// Rows of shared memory, each with one counter for every expert.
struct Counters {
  static constexpr int kRowsBesideRuns = 2;

  [[nodiscard]] ARCWELD_DEVICE int* row(int index) const {
    const int first = index * experts;
    return &gpu::dynamic_shared<int>() + first;
  }
  // The slots of all blocks, and of those before this one.
  [[nodiscard]] ARCWELD_DEVICE int* total() const { return row(0); }
  [[nodiscard]] ARCWELD_DEVICE int* earlier() const { return row(1); }
  [[nodiscard]] ARCWELD_DEVICE int* of_run(int run) const { return row(kRowsBesideRuns + run); }

  ARCWELD_DEVICE void clear(int rows) const {
    for (int i = gpu::thread_index(); i < rows * experts; i += kThreads) row(0)[i] = 0;
    __syncthreads();
  }

  int experts;
};

// A whole warp calls `visit(slot, expert)` for each 32 slots of [first, end) in turn. Lanes past the end are skipped.
template <class Id, class Visit>
ARCWELD_DEVICE void walk(const Sort& sort, int first, int end, const Visit& visit) {
  for (; first < end; first += kLoadsInFlight * kWarpSize) {
    const auto slot = [&](int i) { return first + i * kWarpSize + gpu::lane_index(); };
    Id ids[kLoadsInFlight];
    const auto load = [&](const auto& offset) {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        ids[i] = static_cast<const Id*>(sort.ids.data)[offset(min(slot(i), end - 1))];
    };
    // The usual ids have one stride. Without the general case's branches, their loads are issued together.
    if (sort.ids.rank <= 1) {
      load([&](int index) { return index * sort.ids.strides[0]; });
    } else {
      load([&](int index) { return sort.ids.offset(index); });
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kWarpSize < end) visit(slot(i), slot(i) < end ? sort.expert_of(ids[i]) : kSkipped);
    }
  }
}

ARCWELD_DEVICE Run own_run(const Sort& sort, const Shares& shares) {
  if (gpu::warp_index() >= shares.runs) return {0, 0};
  const int first = gpu::block_index() * shares.block_slots() + gpu::warp_index() * shares.run_slots;
  return {first, min(first + shares.run_slots, sort.slots)};
}

template <class Id>
ARCWELD_DEVICE void count_run(const Sort& sort, Run run, int* counts) {
  walk<Id>(sort, run.begin, run.end, [&](int /*slot*/, int expert) {
    if (expert != kSkipped) atomicAdd(&counts[expert], 1);
  });
}

template <class Id>
__global__ void __launch_bounds__(kThreads) count_slots(const __grid_constant__ Sort sort, const Shares shares) {
  const Counters counters{sort.experts};
  counters.clear(1);
  gpu::await_previous_kernel_then_release();
  count_run<Id>(sort, own_run(sort, shares), counters.total());
  __syncthreads();
  for (int expert = gpu::thread_index(); expert < sort.experts; expert += kThreads) {
    shares.table[gpu::block_index() * sort.experts + expert] = counters.total()[expert];
  }
}

// With few experts, several threads share each column.
ARCWELD_DEVICE void sum_table(const Shares& shares, const Counters& counters) {
  const int experts = counters.experts;
  const int sharers = max(kThreads / experts, 1);
  for (int item = gpu::thread_index(); item < sharers * experts; item += kThreads) {
    const int expert = item % experts;
    int total = 0;
    int earlier = 0;
    for (int first = item / experts; first < shares.blocks; first += kTableLoadsInFlight * sharers) {
      const auto block = [&](int i) { return first + i * sharers; };
      int counts[kTableLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kTableLoadsInFlight; ++i) {
        counts[i] = block(i) < shares.blocks ? shares.table[block(i) * experts + expert] : 0;
      }
#pragma unroll
      for (int i = 0; i < kTableLoadsInFlight; ++i) {
        total += counts[i];
        earlier += block(i) < gpu::block_index() ? counts[i] : 0;
      }
    }
    atomicAdd(&counters.total()[expert], total);
    atomicAdd(&counters.earlier()[expert], earlier);
  }
}

// Replaces each run's counts by its first rows. A thread owns one expert in each round.
ARCWELD_DEVICE void find_first_rows(const Sort& sort, const Shares& shares, const Counters& counters) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  for (int round = 0, rows_before = 0; round < sort.experts; round += kThreads) {
    const int expert = round + gpu::thread_index();
    const bool has_expert = expert < sort.experts;
    int counts[kWarps];
    int total = 0;
    if (has_expert) {
#pragma unroll
      for (int run = 0; run < kWarps; ++run)
        total += counts[run] = run < shares.runs ? counters.of_run(run)[expert] : 0;
      if (shares.blocks > 1) total = counters.total()[expert];
    }

    int begin = 0;
    int round_rows = 0;
    Scan(storage).ExclusiveSum(shares.pad_to.divide(total + sort.pad_to - 1) * sort.pad_to, begin, round_rows);
    begin += rows_before;
    rows_before += round_rows;
    if (has_expert) {
      if (gpu::block_index() == 0) {
        sort.begins[expert] = begin;
        sort.ends[expert] = begin + total;
      }
      int row = begin + counters.earlier()[expert];
#pragma unroll
      for (int run = 0; run < kWarps; ++run) {
        if (run < shares.runs) counters.of_run(run)[expert] = row;
        row += counts[run];
      }
    }
    __syncthreads();
  }
}

template <class Id>
__global__ void __launch_bounds__(kThreads) place_slots(const __grid_constant__ Sort sort, const Shares shares) {
  const Counters counters{sort.experts};
  const Run run = own_run(sort, shares);
  int* own_counters = counters.of_run(gpu::warp_index());
  counters.clear(Counters::kRowsBesideRuns + shares.runs);
  gpu::await_previous_kernel_then_release();
  count_run<Id>(sort, run, own_counters);
  if (shares.blocks > 1) sum_table(shares, counters);
  __syncthreads();
  find_first_rows(sort, shares, counters);

  walk<Id>(sort, run.begin, run.end, [&](int slot, int expert) {
    const unsigned peers = __match_any_sync(gpu::kAllLanes, expert);
    const int rank = __popc(peers & ((1U << gpu::lane_index()) - 1));
    const int row = expert == kSkipped ? kSkipped : own_counters[expert] + rank;
    __syncwarp();
    if (expert != kSkipped && rank == 0) own_counters[expert] = row + __popc(peers);
    __syncwarp();
    if (slot < run.end) sort.rows[slot] = row;
  });
}

// One block. A thread owns one expert in each round.
__global__ void __launch_bounds__(kThreads) stack_counts(const __grid_constant__ Counts problem) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const auto cut = [&](int64_t rows) { return static_cast<int>(std::clamp<int64_t>(rows, 0, problem.num_rows)); };
  gpu::await_previous_kernel_then_release();
  for (int round = 0, rows_before = 0; round < problem.experts; round += kThreads) {
    const int expert = round + gpu::thread_index();
    const int64_t count = expert < problem.experts ? cut(problem.counts.integer(expert)) : 0;
    int64_t begin = 0;
    int64_t round_rows = 0;
    Scan(storage).ExclusiveSum(count, begin, round_rows);
    if (expert < problem.experts) {
      problem.begins[expert] = cut(rows_before + begin);
      problem.ends[expert] = cut(rows_before + begin + count);
    }
    rows_before = cut(rows_before + round_rows);
    __syncthreads();
  }
}

Shares cut_slots(const Sort& sort) {
  constexpr int kMostSlotsAlone = 1024;  // Up to here, a second launch costs more than it spreads.
  constexpr int kLeastBlockSlots = 512;
  constexpr int kMostBlocks = 256;
  // A block's time is its slots and the table's rows, and a row costs about as much as this many slots.
  const int row_cost = std::max(sort.experts / 16, 16);
  const int slots = std::max(sort.slots, 1);
  const auto balanced = static_cast<int>(std::sqrt(static_cast<double>(slots) * row_cost));
  const int block_slots =
      slots <= kMostSlotsAlone ? slots : std::max({balanced, kLeastBlockSlots, ceil_div(slots, kMostBlocks)});
  const int runs =
      std::min({kWarps, ceil_div(block_slots, kWarpSize), kMostCounters / sort.experts - Counters::kRowsBesideRuns});
  const int run_slots = round_up(ceil_div(block_slots, runs), kWarpSize);
  return {.blocks = ceil_div(slots, runs * run_slots),
          .runs = runs,
          .run_slots = run_slots,
          .pad_to = Divisor(sort.pad_to),
          .table = nullptr};
}

template <class Id>
void launch_sort(const Sort& sort, const Shares& shares, const gpu::Stream& stream) {
  constexpr int kCounterBytes = sizeof(int);
  const int row_bytes = sort.experts * kCounterBytes;
  if (shares.blocks > 1) stream.launch(count_slots<Id>, {shares.blocks, kThreads, row_bytes}, sort, shares);
  const gpu::Grid grid{.blocks = shares.blocks,
                       .threads = kThreads,
                       .shared_bytes = (Counters::kRowsBesideRuns + shares.runs) * row_bytes,
                       .most_shared_bytes = kMostCounters * kCounterBytes};
  stream.launch(place_slots<Id>, grid, sort, shares);
}

}  // namespace

void run_cuda(const Sort& sort, Arena& arena, const Site& site) {
  Shares shares = cut_slots(sort);
  shares.table = arena.take<int>(shares.blocks > 1 ? shares.blocks * sort.experts : 0);
  if (arena.is_measuring()) return;
  const gpu::Stream stream(site);
  (sort.ids.dtype == DType::kInt32 ? launch_sort<std::int32_t> : launch_sort<int64_t>)(sort, shares, stream);
}

void run_cuda(const Counts& problem, const Site& site) {
  gpu::Stream(site).launch(stack_counts, {1, kThreads}, problem);
}

}  // namespace arcweld::moe
