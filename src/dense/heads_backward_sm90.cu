// Back through the heads' rotation and norms, in one pass that also lays the three gradients side by side.
//
// A block owns one tile's columns of a chunk of one sequence, and each of its warps 16 of those tokens. So a lane keeps
// its columns, and sums their share of the norm's weight gradient. A second kernel adds up the blocks' shares in order.
#include "dense/heads.cuh"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;
using gemm::kWarpCols;

constexpr int kWarps = kWarpCols / gpu::kWarpSize;  // So that a thread sums one column of the block's share.
constexpr int kChunkTokens = kWarps * gemm::kWarpRows;
constexpr int kPrefetchTokens = 3;  // What keeps enough bytes in flight, at no cost in registers.

// `shares` is [chunks, tiles, kWarpCols].
template <class T>
__global__ void __launch_bounds__(kWarpCols, 3)
    heads_backward_kernel(const __grid_constant__ HeadsBackward problem, gemm::RowView<T> projected, int tiles,
                          float* shares) {
  __shared__ float warp_shares[kWarps][kWarpCols];
  const Transform& transform = problem.transform;
  const int length = transform.rotation.length;
  const int chunk = gpu::block_index() / tiles;
  const int batch = chunk / ceil_div(length, kChunkTokens);
  const int start = chunk % ceil_div(length, kChunkTokens) * kChunkTokens + gpu::uniform_warp_index() * gemm::kWarpRows;
  const int count = min(gemm::kWarpRows, length - start);
  const int first_token = batch * length + start;
  const gemm::Column column =
      problem.parts.locate<kWarpCols>(gpu::block_index() % tiles * kWarpCols, gpu::lane_index() * kPackSize);
  const int part = __shfl_sync(gpu::kAllLanes, column.part, 0);  // So that the compiler knows that the warp agrees.
  const int side = min(part, kTransformedParts - 1);
  const bool is_transformed = part < kTransformedParts;
  const auto from_start = [&](const HeadVectors& heads, bool is_read) {
    const auto* first = heads.address(batch, start, column.in_part / transform.rotation.width, col_in_head(transform));
    const auto row_bytes = static_cast<uint32_t>(heads.strides[kTokenAxis] * sizeof(T));
    return gemm::ColumnView<const T>{first, row_bytes, is_read && column.is_live};
  };
  const auto upstream = from_start(problem.upstream[part], true);
  const auto unnormed = from_start(problem.unnormed[side], is_transformed && transform.norms[side].is_on);
  const auto out = projected.from(column.joined, column.is_live);
  const auto prefetch = [&](int index) {
    if (index >= count) return;
    upstream.prefetch(index);
    unnormed.prefetch(index);
  };
  for (int index = 0; index < kPrefetchTokens; ++index) prefetch(index);
  gpu::await_previous_kernel();

  const HeadNorm norm(transform, side);
  const Rotation rotation(transform, first_token);
  Floats share = {};
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    auto pack = upstream.load(index);
    const auto kept = unnormed.load(index);
    prefetch(index + kPrefetchTokens);
    if (is_transformed) {
      const Rotation::Angles angles = rotation.load(first_token + index);
      Floats grad;
      widen(pack, grad);
      rotation.turn<true>(angles, grad);
      if (norm.is_on()) {
        Floats x;
        widen(kept, x);
        const float factor = norm.normalize(x);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) share[i] = fmaf(grad[i], x[i], share[i]);
        norm.apply_weight(grad);
        const float along = norm.mean_product(grad, x);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) grad[i] = factor * fmaf(-along, x[i], grad[i]);
      }
      pack = gemm::RowPack<T>::rounded(grad);
    }
    out.store(first_token + index, pack);
  }

  if (!is_transformed || problem.grad_weights[part].data == nullptr) return;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    warp_shares[gpu::warp_index()][gpu::lane_index() * kPackSize + i] = column.is_live ? share[i] : 0;
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (const auto& each : warp_shares) sum += each[gpu::thread_index()];
  shares[int64_t{gpu::block_index()} * kWarpCols + gpu::thread_index()] = sum;
}

constexpr int kSumThreads = 1024;

// A block owns one pack of columns of one weight. Its threads take that part's heads of every chunk in turn.
__global__ void __launch_bounds__(kSumThreads)
    sum_shares_kernel(const __grid_constant__ HeadsBackward problem, int chunks, int tiles, const float* shares) {
  constexpr int kGroups = kSumThreads / kPackSize;
  __shared__ double sums[kGroups][kPackSize];
  const int head_dim = problem.transform.rotation.width;
  const int part = gpu::block_index() * kPackSize / head_dim;
  const int own = gpu::thread_index() % kPackSize;
  const int group = gpu::thread_index() / kPackSize;
  const int col = gpu::block_index() * kPackSize % head_dim + own;
  const int heads = problem.parts.widths[part] / head_dim;
  const int first_col = part == 0 ? 0 : round_up(problem.parts.widths[0], kWarpCols);
  const auto [gradient, dtype] = problem.grad_weights[part];
  gpu::await_previous_kernel();
  if (gradient == nullptr) return;

  double sum = 0;
#pragma unroll 4
  for (int64_t index = group; index < int64_t{chunks} * heads; index += kGroups) {
    sum += shares[index / heads * tiles * kWarpCols + first_col + index % heads * head_dim + col];
  }
  sums[group][own] = sum;
  for (int half = kGroups / 2; half > 0; half /= 2) {
    __syncthreads();
    if (group < half) sums[group][own] += sums[group + half][own];
  }
  if (group == 0) gpu::store_float(gradient, dtype, col, static_cast<float>(sums[0][own]));
}

}  // namespace

void run_sm90(const HeadsBackward& problem, Arena& arena, const Site& site) {
  const int tiles = problem.parts.tiles(kWarpCols);
  const rope::Problem& rotation = problem.transform.rotation;
  const int chunks =
      rotation.tokens == 0 ? 0 : rotation.tokens / rotation.length * ceil_div(rotation.length, kChunkTokens);
  const int64_t blocks = int64_t{chunks} * tiles;
  const bool sums_weights = problem.grad_weights[0].data != nullptr || problem.grad_weights[1].data != nullptr;
  auto* const shares = arena.take<float>(sums_weights ? blocks * kWarpCols : 0);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  gpu::with_16_bit_type(problem.dtype, [&]<class T>(T) {
    const gemm::RowView<T> out(static_cast<T*>(problem.grad_projected.data), problem.grad_projected.row_stride);
    stream.launch(heads_backward_kernel<T>, {.blocks = blocks, .threads = kWarpCols}, problem, out, tiles, shares);
  });
  if (!sums_weights) return;
  const gpu::Grid grid{.blocks = kTransformedParts * rotation.width / kPackSize, .threads = kSumThreads};
  stream.launch(sum_shares_kernel, grid, problem, chunks, tiles, shares);
}

}  // namespace arcweld::dense
