// Block top-k on a GPU. One thread block owns one row.
//
// A row is usually a few kilobytes, so the time is a chain of latencies: the sequence's length, then its scores, then
// the barriers of the selection. All that needs no memory is done before the previous kernel has finished.
#include <algorithm>

#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"
#include "decode/topk_prune.cuh"
#include "decode/topk_radix.cuh"

namespace arcweld::topk {
namespace {

// Two blocks at work on each multiprocessor, and two of the next launch waiting.
constexpr int kBlocksPerMultiprocessor = 4;

struct Selectors {
  Pruner pruner;
  RadixSelector radix;
};

// `computed_here` for an address, which stays known to be global.
template <class T>
ARCWELD_DEVICE T* global_here(T* address) {
  address = gpu::computed_here(address);
  __builtin_assume(__isGlobal(address));
  return address;
}

// A thread block's row, as far as it is known without reading memory.
template <class T>
struct Job {
  int head;
  int sequence;
  Strided<const T> scores;
  const std::byte* length;
  const T* own_cache_line;
  bool has_cache_line;

  ARCWELD_DEVICE Job(const Problem& problem, int prefetched_columns)
      : head(gpu::block_index() % problem.heads),
        sequence(gpu::block_index() / problem.heads),
        scores(problem.score.line<const T>(head, sequence)),
        length(global_here(problem.seq_lens.address(sequence))) {
    constexpr int kCacheLineBytes = 128;
    const int column = thread_index() * (kCacheLineBytes / static_cast<int>(sizeof(T)));
    scores.data = global_here(scores.data);
    own_cache_line = global_here(scores.data + column);
    has_cache_line = column < prefetched_columns;
  }

  // Comes before any access to global memory. Hints to L2 are none, so the length and the row's start set out at once.
  ARCWELD_DEVICE void begin() const {
    if (has_cache_line) gpu::prefetch_line(own_cache_line);
    if (thread_index() == 0) gpu::prefetch_line(length);
    gpu::await_previous_kernel_then_release();
  }
};

// Fills all `k` ids.
template <class T>
ARCWELD_DEVICE void select(const Row<T>& row, Selectors& selectors) {
  if (row.count <= row.k) {
#pragma unroll 1
    for (int i = thread_index(); i < row.k; i += kThreads) row.ids[i] = i < row.count ? i : kNoBlock;
  } else if (row.count <= kWarpSize) {
    if (warp_index() == 0) select_in_warp(row);
  } else if (row.k > Pruner::kLargestK || row.scores.column_stride() != 1 || !selectors.pruner.select(row)) {
    selectors.radix.select(row);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    topk_kernel(const Problem problem, const IdOutput output, int prefetched_columns) {
  __shared__ Selectors selectors;
  selectors.pruner.reset();
  const Job<T> job(problem, prefetched_columns);
  const Strided<int> ids{global_here(output.ids.at(job.head, job.sequence)), {output.ids.column_stride()}};
  __syncthreads();

  job.begin();
  const int tokens = problem.blocks.live_tokens(problem.seq_lens.load(job.length));
  select(Row<T>{job.scores, problem.blocks.count(tokens), problem.k, ids}, selectors);
}

// Each thread owns every 256th entry. Those past the `selected` blocks' are `filler`.
ARCWELD_DEVICE void write_pages(const Problem& problem, const PageOutput& output, int head, Strided<int> table,
                                Strided<const int> places, const int* ids, int selected, int filler) {
  constexpr int kLoadsInFlight = 8;
  const Pages& pages = output.pages;
  const int entries = problem.k * pages.per_block.value();
  const int live_entries = selected * pages.per_block.value();
#pragma unroll 1
  for (int first = thread_index(); first < entries; first += kLoadsInFlight * kThreads) {
    int loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int entry = first + i * kThreads;
      if (entry >= live_entries) break;
      loaded[i] = places[pages.position(ids, entry)];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int entry = first + i * kThreads;
      if (entry >= entries) break;
      table[entry] = entry < live_entries ? pages.entry(loaded[i], problem.heads, head) : filler;
    }
  }
}

// The selection goes to dynamic shared memory.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    topk_pages_kernel(const Problem problem, const PageOutput output, int prefetched_columns) {
  __shared__ Selectors selectors;
  selectors.pruner.reset();
  const Job<T> job(problem, prefetched_columns);
  int* ids = &gpu::dynamic_shared<int>();
  const std::byte* slot_address = global_here(output.slot_ids.address(job.sequence));
  const Strided<int> table{global_here(output.table.at(job.head, job.sequence)), {output.table.column_stride()}};
  __syncthreads();

  if (thread_index() == 0) gpu::prefetch_line(slot_address);
  job.begin();
  const int64_t length = problem.seq_lens.load(job.length);
  const int64_t slot = output.slot_ids.load(slot_address);
  const bool is_valid = length >= 0 && slot >= 0 && slot < output.requests;
  const int tokens = is_valid ? problem.blocks.live_tokens(length) : 0;
  const Row<T> row{job.scores, problem.blocks.count(tokens), problem.k, {ids, 1}};
  select(row, selectors);
  __syncthreads();

  const int selected = min(row.count, row.k);
  write_pages(problem, output, job.head, table, output.req_to_token.line(0, is_valid ? slot : 0), ids, selected,
              is_valid ? 0 : kNoBlock);
  if (thread_index() == kThreads - 1) {
    output.lengths[gpu::block_index()] = is_valid ? problem.blocks.tokens_in(ids, selected, tokens) : kNoBlock;
  }
}

// Short rows waste what is prefetched, so a launch risks little more than arrives within one memory latency.
int columns_to_prefetch(const Problem& problem) {
  constexpr int kColumnsInAll = 262144;
  if (problem.score.column_stride() != 1 || problem.rows() == 0) return 0;
  return std::min(problem.width, std::clamp(kColumnsInAll / problem.rows(), 256, 4096));
}

}  // namespace

void run_cuda(const Problem& problem, const IdOutput& output, const Site& site) {
  const gpu::Stream stream(site);
  gpu::with_float_type(problem.dtype, [&]<class T>(T) {
    stream.launch(topk_kernel<T>, {problem.rows(), kThreads}, problem, output, columns_to_prefetch(problem));
  });
}

void run_cuda(const Problem& problem, const PageOutput& output, const Site& site) {
  const gpu::Stream stream(site);
  const gpu::Grid grid{problem.rows(), kThreads, problem.k * static_cast<int>(sizeof(int))};
  gpu::with_float_type(problem.dtype, [&]<class T>(T) {
    stream.launch(topk_pages_kernel<T>, grid, problem, output, columns_to_prefetch(problem));
  });
}

}  // namespace arcweld::topk
