#include "cuda/floats.cuh"
#include "head/gradient_products.cuh"

namespace arcweld::head {
namespace {

constexpr int kRowThreads = 256;

// Block i writes token i's gradient.
template <class T>
__global__ void __launch_bounds__(kRowThreads)
    unpack_gradient(LiveTokens live, Matrix<float> totals, const float* row_factors, int width, T* gradient) {
  gpu::await_previous_kernel();
  const int row = live.row_of_token[gpu::block_index()];
  const LiveSummary summary = *live.summary;
  const float row_factor = row >= 0 && row_factors != nullptr ? row_factors[row] : 1;
  // NOLINTNEXTLINE(readability-avoid-nested-conditional-operator)
  const int splits = row < 0 ? 0 : row < summary.cut.whole_rows ? 1 : summary.cut.splits;
  const int64_t split_stride = (summary.count - summary.cut.whole_rows) * totals.row_stride;
  T* destination = gradient + int64_t{gpu::block_index()} * width;
#pragma unroll 4
  for (int col = gpu::thread_index(); col < width; col += kRowThreads) {
    float total = splits > 0 ? *totals.at(row, col) : 0.0F;
    for (int split = 1; split < splits; ++split) total += totals.at(row, col)[split * split_stride];
    destination[col] = summary.gradient_factor * (row_factor * total);
  }
}

constexpr int kColumnWarps = 8;

// A block owns 32 columns, one for each lane. A warp sums every eighth row, in fp64, since there may be millions.
__global__ void __launch_bounds__(kColumnWarps* gpu::kWarpSize)
    sum_columns(Matrix<float> terms, const LiveSummary* summary, Gradient gradient, bool accumulate, int first_col) {
  __shared__ double sums[kColumnWarps][gpu::kWarpSize];
  gpu::await_previous_kernel();

  const int col = gpu::block_index() * gpu::kWarpSize + gpu::lane_index();
  const int rows = col < terms.cols ? LiveTokens::bias_term_rows(summary->count) : 0;
  double sum = 0;
#pragma unroll 8
  for (int row = gpu::warp_index(); row < rows; row += kColumnWarps) sum += *terms.at(row, col);
  sums[gpu::warp_index()][gpu::lane_index()] = sum;
  __syncthreads();

  if (gpu::warp_index() > 0 || col >= terms.cols) return;
  for (int warp = 1; warp < kColumnWarps; ++warp) sum += sums[warp][gpu::lane_index()];
  const float earlier = accumulate ? static_cast<const float*>(gradient.data)[first_col + col] : 0;
  gpu::store_float(gradient.data, gradient.dtype, first_col + col,
                   static_cast<float>(earlier + sum * summary->gradient_factor));
}

}  // namespace

void unpack_hidden_gradient(const gpu::Stream& stream, const LiveTokens& live, const Matrix<float>& totals,
                            const float* row_factors, int width, const Gradient& gradient) {
  gpu::with_float_type(gradient.dtype, [&]<class T>(T) {
    stream.launch(unpack_gradient<T>, {live.capacity, kRowThreads}, live, totals, row_factors, width,
                  static_cast<T*>(gradient.data));
  });
}

void sum_bias_gradient(const gpu::Stream& stream, const LiveTokens& live, const Slab& slab,
                       const Gradients& gradients) {
  stream.launch(sum_columns, {ceil_div(slab.cols, gpu::kWarpSize), kColumnWarps * gpu::kWarpSize},
                slab.bias_terms.col_range(0, slab.cols), live.summary, gradients.bias, gradients.accumulate,
                slab.first);
}

}  // namespace arcweld::head
