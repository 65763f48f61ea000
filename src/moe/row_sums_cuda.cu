// The sum of each expert's rows, which is its bias's gradient.
#include "core/long_sum.h"
#include "core/rows.h"
#include "cuda/floats.cuh"
#include "cuda/runtime.cuh"
#include "moe/products.h"

namespace arcweld::moe {
namespace {

constexpr int kThreadsAcross = 8;
constexpr int kThreadsDown = 64;
constexpr int kThreads = kThreadsAcross * kThreadsDown;
constexpr int kChainRows = kLongestChain * kThreadsDown;

// A block owns some columns of one expert, and a thread `kSize` of them in every 64th row. The 64 partial sums of a
// column are then added in order, so the bits don't depend on `kSize`.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    row_sums_kernel(const Groups groups, const Matrix<const T> x, const float* weights, void* out, DType out_dtype) {
  constexpr int kBlockCols = kThreadsAcross * kSize;
  __shared__ float partials[kThreadsDown][kBlockCols + 1];
  const int blocks_across = ceil_div(x.cols, kBlockCols);
  const int expert = gpu::block_index() / blocks_across;
  const int first_col = gpu::block_index() % blocks_across * kBlockCols;
  const int own_col = gpu::thread_index() % kThreadsAcross * kSize;
  const int own_row = gpu::thread_index() / kThreadsAcross;
  gpu::await_previous_kernel();

  const auto [begin, end] = groups.owned(expert);
  float sums[kSize] = {};
  float totals[kSize] = {};
  for (int first = begin + own_row; first < end && first_col + own_col < x.cols; first += kChainRows) {
#pragma unroll 4
    for (int row = first; row < min(end, first + kChainRows); row += kThreadsDown) {
      const auto values = *reinterpret_cast<const gpu::Vector<T, kSize>*>(x.at(row, first_col + own_col));
      const float weight = weights == nullptr ? 1.0F : weights[row];
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i] = fmaf(weight, static_cast<float>(values.values[i]), sums[i]);
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) carry_over(sums[i], totals[i]);
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    partials[own_row][own_col + i] = totals[i];  // NOLINT(clang-analyzer-security.ArrayBound): no index is negative.
  }
  __syncthreads();

  const int col = gpu::thread_index();
  if (col >= kBlockCols || first_col + col >= x.cols) return;
  float total = 0;
  for (const auto& partial : partials) total += partial[col];
  gpu::store_float(out, out_dtype, int64_t{expert} * x.cols + first_col + col, total);
}

}  // namespace

void run_cuda(const RowSums& sums, const Common& common, const Site& site) {
  const gpu::Stream stream(site);
  gpu::with_float_type(sums.x.dtype(), [&]<class T>(T) {
    constexpr int kVector = gpu::kVectorSize<T>;
    const auto x = matrix_of<const T>(sums.x);
    const bool in_vectors = Rows::of_vectors(sums.x).is_vectorizable() && x.cols % kVector == 0;
    const int64_t blocks_across = ceil_div(x.cols, kThreadsAcross * (in_vectors ? kVector : 1));
    stream.launch(in_vectors ? row_sums_kernel<T, kVector> : row_sums_kernel<T, 1>,
                  {.blocks = common.groups.count * blocks_across, .threads = kThreads}, common.groups, x, sums.weights,
                  sums.out.mutable_data(), sums.out.dtype());
  });
}

}  // namespace arcweld::moe
