// Back through the heads' rotation and norms, in one pass that also lays the three gradients side by side.
//
// A block owns one tile's columns of a chunk of tokens, and its warps take the tokens in turn. So a lane keeps its
// columns, and sums their share of the norm's weight gradient. A second kernel adds up the blocks' shares in order.
#include "dense/heads.cuh"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;
using gemm::kWarpCols;

constexpr int kWarps = kWarpCols / gpu::kWarpSize;  // So that a thread sums one column of the block's share.
constexpr int kChunkTokens = 128;

template <class T>
struct TokenInputs {
  ARCWELD_DEVICE TokenInputs(const HeadsBackward& problem, const gemm::Column& column, int token, int end) {
    if (!column.is_live || token >= end) return;
    const rope::Problem& rotation = problem.transform.rotation;
    const int batch = token / rotation.length;
    const int head = column.in_part / rotation.width;
    const auto load = [&](const HeadVectors& heads) {
      const T* first = heads.at<const T>(batch, token - batch * rotation.length, head) + col_in_head(problem.transform);
      return *reinterpret_cast<const gemm::RowPack<T>*>(first);
    };
    grad = load(problem.upstream[column.part]);
    if (column.part == kTransformedParts) return;
    if (problem.transform.norms[column.part].is_on) unnormed = load(problem.unnormed[column.part]);
  }

  gemm::RowPack<T> grad{};
  gemm::RowPack<T> unnormed{};
};

// `shares` is [chunks, tiles, kWarpCols].
template <class T>
__global__ void __launch_bounds__(kWarpCols, 3)
    heads_backward_kernel(const __grid_constant__ HeadsBackward problem, int tiles, float* shares) {
  __shared__ float warp_shares[kWarps][kWarpCols];
  const Transform& transform = problem.transform;
  const gemm::Column column =
      problem.parts.locate<kWarpCols>(gpu::block_index() % tiles * kWarpCols, gpu::lane_index() * kPackSize);
  const int start = gpu::block_index() / tiles * kChunkTokens;
  const int end = min(start + kChunkTokens, transform.rotation.tokens);
  const gemm::RowView<T> out{static_cast<T*>(problem.grad_projected.data), problem.grad_projected.row_stride};
  gpu::await_previous_kernel();

  Floats share = {};
  TokenInputs<T> next(problem, column, start + gpu::warp_index(), end);
#pragma unroll 1
  for (int token = start + gpu::warp_index(); token < end; token += kWarps) {
    auto [pack, unnormed] = next;
    next = TokenInputs<T>(problem, column, token + kWarps, end);
    if (column.part < kTransformedParts) {
      Angles angles;
      angles.load(transform, token);
      Floats grad;
      widen(pack, grad);
      angles.rotate<true>(transform, grad);
      if (const Norm& norm = transform.norms[column.part]; norm.is_on) {
        Floats x;
        widen(unnormed, x);
        const float factor = normalize(transform, norm, x);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) share[i] = fmaf(grad[i], x[i], share[i]);
        apply_weight(transform, norm, grad);
        const float along = head_mean(transform, grad, x);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) grad[i] = factor * fmaf(-along, x[i], grad[i]);
      }
      pack = gemm::RowPack<T>::rounded(grad);
    }
    out.store({token, column}, column.joined, pack);
  }

  if (column.part == kTransformedParts || problem.grad_weights[column.part].data == nullptr) return;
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
  const int chunks = ceil_div(problem.transform.rotation.tokens, kChunkTokens);
  const int64_t blocks = int64_t{chunks} * tiles;
  const bool sums_weights = problem.grad_weights[0].data != nullptr || problem.grad_weights[1].data != nullptr;
  auto* const shares = arena.take<float>(sums_weights ? blocks * kWarpCols : 0);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  gpu::with_16_bit_type(problem.dtype, [&]<class T>(T) {
    stream.launch(heads_backward_kernel<T>, {.blocks = blocks, .threads = kWarpCols}, problem, tiles, shares);
  });
  if (!sums_weights) return;
  const gpu::Grid grid{.blocks = kTransformedParts * problem.transform.rotation.width / kPackSize,
                       .threads = kSumThreads};
  stream.launch(sum_shares_kernel, grid, problem, chunks, tiles, shares);
}

}  // namespace arcweld::dense
