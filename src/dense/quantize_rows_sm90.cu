// Quantises rows. A block owns one, and holds it in registers between its maximum and its rounding.
#include "dense/e4m3.cuh"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;

constexpr int kMostThreads = 512;
constexpr int kHeldPacks = 4;  // By each thread. The rest of a longer row is read twice.

ARCWELD_DEVICE float block_max(float largest) {
  __shared__ unsigned of_warps[kMostThreads / gpu::kWarpSize];
  const unsigned own = __reduce_max_sync(gpu::kAllLanes, __float_as_uint(largest));
  if (gpu::lane_index() == 0) of_warps[gpu::warp_index()] = own;
  __syncthreads();
  const bool has_warp = gpu::lane_index() < static_cast<int>(blockDim.x) / gpu::kWarpSize;
  return __uint_as_float(__reduce_max_sync(gpu::kAllLanes, has_warp ? of_warps[gpu::lane_index()] : 0));
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) quantize_rows_kernel(const __grid_constant__ QuantizeRows problem) {
  const Matrix<const void>& x = problem.x.matrix;
  const int row = block_index_from_end();
  const int first = gpu::thread_index() * kPackSize;
  const int stride = static_cast<int>(blockDim.x) * kPackSize;
  gpu::await_previous_kernel();

  AnyPack held[kHeldPacks];
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) held[i] = load_pack<T>(x, row, first + i * stride);
  const auto for_each_pack = [&](const auto& visit) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) {
      held[i].template widen<T>(values);
      visit(first + i * stride, values);
    }
#pragma unroll 1
    for (int col = first + kHeldPacks * stride; col < x.cols; col += stride) {
      load_pack<T>(x, row, col).template widen<T>(values);
      visit(col, values);
    }
  };

  float largest = 0;
  for_each_pack([&](int /*col*/, const Floats& values) {
#pragma unroll
    for (const float value : values) largest = max_magnitude(largest, value);
  });
  const float scale = scale_for(block_max(largest));
  if (first == 0) problem.out.scales[row] = scale;
  const float inverse = __frcp_rn(scale);
  for_each_pack(
      [&](int col, const Floats& values) { store_pack(problem.out.values, row, col, to_e4m3(values, inverse)); });
}

}  // namespace

void run_sm90(const QuantizeRows& problem, const Site& site) {
  const Matrix<const void>& x = problem.x.matrix;
  const int threads = round_up(ceil_div(x.cols, kHeldPacks * kPackSize), gpu::kWarpSize);
  const gpu::Grid grid{.blocks = x.rows, .threads = std::min(threads, kMostThreads)};
  const gpu::Stream stream(site);
  gpu::with_float_type(problem.x.dtype, [&]<class T>(T) { stream.launch(quantize_rows_kernel<T>, grid, problem); });
}

}  // namespace arcweld::dense
