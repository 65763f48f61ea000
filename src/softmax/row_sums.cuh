// Runs a `Sum` of row_sums.h on the GPU, with no atomics: the order of its additions depends on the row count alone.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"
#include "softmax/row_sums.h"

namespace arcweld::softmax {

// Leaves the block's totals in its first warp. A second call needs a barrier between the two.
template <int kThreads, size_t kTerms>
ARCWELD_DEVICE void sum_over_block(std::array<double, kTerms>& totals) {
  constexpr int kWarps = kThreads / gpu::kWarpSize;
  __shared__ std::array<double, kTerms> of_warps[kWarps];
  totals = gpu::warp_sum(totals);
  if (gpu::lane_index() == 0) of_warps[gpu::warp_index()] = totals;
  __syncthreads();
  if (gpu::warp_index() > 0) return;
  totals = gpu::lane_index() < kWarps ? of_warps[gpu::lane_index()] : std::array<double, kTerms>{};
  totals = gpu::warp_sum(totals);
}

// A block owns every `block_count()`th run of kThreads * kUnroll rows. A lone block also finishes the sum.
template <class Sum>
__global__ void __launch_bounds__(Sum::kThreads)
    sum_runs(const __grid_constant__ Sum sum, int64_t rows, typename Sum::Totals* partials) {
  constexpr int64_t kRun = int64_t{Sum::kThreads} * Sum::kUnroll;
  gpu::await_previous_kernel();

  typename Sum::Totals totals{};
  for (int64_t first = gpu::block_index() * kRun + gpu::thread_index(); first < rows;
       first += gpu::block_count() * kRun) {
    decltype(sum.load(0)) loaded[Sum::kUnroll];
#pragma unroll
    for (int i = 0; i < Sum::kUnroll; ++i) loaded[i] = sum.load(std::min(first + i * Sum::kThreads, rows - 1));
#pragma unroll
    for (int i = 0; i < Sum::kUnroll; ++i) {
      const int64_t row = first + i * Sum::kThreads;
      if (row < rows) add_terms(totals, sum.terms(row, loaded[i]));
    }
  }
  sum_over_block<Sum::kThreads>(totals);
  if (gpu::thread_index() > 0) return;
  if (gpu::block_count() == 1) return sum.finish(totals);
  partials[gpu::block_index()] = totals;
}

// One block, in which a thread owns the totals of one block of `sum_runs`.
template <class Sum>
__global__ void __launch_bounds__(Partials::kMaxBlocks)
    sum_partials(const __grid_constant__ Sum sum, int blocks, const typename Sum::Totals* partials) {
  gpu::await_previous_kernel();
  auto totals = gpu::thread_index() < blocks ? partials[gpu::thread_index()] : typename Sum::Totals{};
  sum_over_block<Partials::kMaxBlocks>(totals);
  if (gpu::thread_index() == 0) sum.finish(totals);
}

template <class Sum>
void sum_rows(const gpu::Stream& stream, const Sum& sum, int64_t rows, Partials partials) {
  static_assert(std::tuple_size_v<typename Sum::Totals> <= Partials::kMaxTerms);
  auto* const shares = reinterpret_cast<Sum::Totals*>(partials.data);
  const int64_t runs = ceil_div(rows, Sum::kThreads * Sum::kUnroll);
  // A second run costs one block less than a second launch would.
  const int blocks = runs <= 2 ? 1 : static_cast<int>(std::min<int64_t>(runs, Partials::kMaxBlocks));
  stream.launch(sum_runs<Sum>, {blocks, Sum::kThreads}, sum, rows, shares);
  if (blocks > 1) stream.launch(sum_partials<Sum>, {1, Partials::kMaxBlocks}, sum, blocks, shares);
}

}  // namespace arcweld::softmax
