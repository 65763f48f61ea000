// Quantises rows, or their norms. A block owns one, and holds it in registers between its maximum and its rounding.
#include "arcweld/dense/fp8.h"
#include "cuda/reduce.cuh"
#include "cuda/with_element.cuh"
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

// In an order that only the number of threads decides.
ARCWELD_DEVICE float block_sum(float own) {
  __shared__ float of_warps[kMostThreads / gpu::kWarpSize];
  own = gpu::warp_sum(own);
  if (gpu::lane_index() == 0) of_warps[gpu::warp_index()] = own;
  __syncthreads();
  float sum = 0;
#pragma unroll 2
  for (int warp = 0; warp < static_cast<int>(blockDim.x) / gpu::kWarpSize; ++warp) sum += of_warps[warp];
  return sum;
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

static_assert(Fp8Norm::kMaxWidth <= kMostThreads * kHeldPacks * kPackSize);

ARCWELD_DEVICE void apply_weight(const Norm& norm, int col, Floats& values) {
  Floats weight;
  gpu::with_element(norm.dtype, [&]<class T>(T) {
    AnyPack pack;
    pack.load(static_cast<const T*>(norm.weight) + col, sizeof(T) == sizeof(float));
    pack.widen<T>(weight);
  });
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) values[j] *= weight[j] + (norm.zero_centered ? 1.0F : 0.0F);
}

template <class T, class Normed>
__global__ void __launch_bounds__(kMostThreads, 2)
    quantize_normed_kernel(const __grid_constant__ QuantizeNormed problem) {
  const Matrix<const void>& x = problem.x.matrix;
  const int row = block_index_from_end();
  const auto col_of = [](int i) { return (i * static_cast<int>(blockDim.x) + gpu::thread_index()) * kPackSize; };
  gpu::await_previous_kernel();

  AnyPack packs[kHeldPacks];
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) packs[i] = load_pack<T>(x, row, col_of(i));
  Floats held[kHeldPacks];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) {
    packs[i].template widen<T>(held[i]);
#pragma unroll
    for (const float value : held[i]) squares = fmaf(value, value, squares);
  }
  const float factor = rsqrtf(__fdividef(block_sum(squares), static_cast<float>(x.cols)) + problem.norm.eps);

  float largest = 0;
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) {
    if (col_of(i) >= x.cols) continue;
#pragma unroll
    for (float& value : held[i]) value *= factor;
    if (problem.norm.weight != nullptr) apply_weight(problem.norm, col_of(i), held[i]);
    const auto rounded = gemm::RowPack<Normed>::rounded(held[i]);
    if (auto* const normed = static_cast<Normed*>(problem.normed.data))
      *reinterpret_cast<gemm::RowPack<Normed>*>(normed + row * problem.normed.row_stride + col_of(i)) = rounded;
    widen(rounded, held[i]);
#pragma unroll
    for (const float value : held[i]) largest = max_magnitude(largest, value);
  }
  const float scale = scale_for(block_max(largest));
  if (gpu::thread_index() == 0) problem.out.scales[row] = scale;
  const float inverse = __frcp_rn(scale);
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) store_pack(problem.out.values, row, col_of(i), to_e4m3(held[i], inverse));
}

gpu::Grid grid_over(const Matrix<const void>& x) {
  const int threads = round_up(ceil_div(x.cols, kHeldPacks * kPackSize), gpu::kWarpSize);
  return {.blocks = x.rows, .threads = std::min(threads, kMostThreads)};
}

}  // namespace

void run_sm90(const QuantizeRows& problem, const Site& site) {
  const gpu::Stream stream(site);
  const gpu::Grid grid = grid_over(problem.x.matrix);
  gpu::with_float_type(problem.x.dtype, [&]<class T>(T) { stream.launch(quantize_rows_kernel<T>, grid, problem); });
}

void run_sm90(const QuantizeNormed& problem, const Site& site) {
  const gpu::Stream stream(site);
  const gpu::Grid grid = grid_over(problem.x.matrix);
  gpu::with_float_type(problem.x.dtype, [&]<class T>(T) {
    gpu::with_16_bit_type(
        problem.dtype, [&]<class Normed>(Normed) { stream.launch(quantize_normed_kernel<T, Normed>, grid, problem); });
  });
}

}  // namespace arcweld::dense
