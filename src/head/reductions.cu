#include "cuda/reduce.cuh"
#include "head/reductions.cuh"

namespace arcweld::head {
namespace {

constexpr int kMergeThreads = 256;

// A warp owns a token. The order of the merges depends on the number of chains alone, so on V alone.
__global__ void __launch_bounds__(kMergeThreads)
    merge_chains(const __grid_constant__ Forward pass, LiveTokens live, ChainSummaries chains) {
  gpu::await_previous_kernel();
  const int token = gpu::warp_index_in_grid();
  if (token >= live.capacity) return;

  Summary total;
  if (const int row = live.row_of_token[token]; row >= 0) {
    const ScoreMap map = live.rows[row].map(pass.problem.asked.map);
    if (live.rows[row].target >= 0) total.target_score = chains.target_scores[row];
    // All the loads first: with few tokens, this kernel's time is their latency.
    Summary parts[ceil_div(ChainSummaries::kMost, gpu::kWarpSize)];
#pragma unroll
    for (int chain = gpu::lane_index(); Summary& part : parts) {
      if (chain < chains.per_row) part = chains.load(row, chain);
      chain += gpu::kWarpSize;
    }
#pragma unroll
    for (const Summary& part : parts) total.merge(part, map);
    gpu::butterfly_inwards([&](gpu::Peer peer) {
      total.merge({peer(total.max), peer(total.sum), peer(total.moment), peer(total.argmax), peer(total.total),
                   peer(total.allowed)},
                  map);
    });
  }
  if (gpu::lane_index() == 0) pass.conclude(token, total);
}

// A thread owns a token.
__global__ void __launch_bounds__(kMergeThreads) merge_ranks(const __grid_constant__ Forward pass) {
  gpu::await_previous_kernel();
  const int token = gpu::block_index() * kMergeThreads + gpu::thread_index();
  if (token < pass.problem.tokens) pass.merge_ranks(token);
}

constexpr int kColumnWarps = 8;

// A block owns 32 columns, one for each lane. A warp sums every eighth row, in fp64, since there may be millions.
__global__ void __launch_bounds__(kColumnWarps* gpu::kWarpSize)
    sum_columns(Matrix<float> terms, const LiveSummary* summary, void* gradient, DType gradient_dtype, int first_col) {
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
  gpu::store_float(gradient, gradient_dtype, first_col + col, static_cast<float>(sum * summary->gradient_factor));
}

void sum_losses(const gpu::Stream& stream, const Forward& pass) {
  if (!pass.ends_in_sum()) return;
  softmax::reduce_losses(stream, pass.sum.reducer, pass.sum.partials, pass.results.loss, pass.sum.result, nullptr);
}

}  // namespace

void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live,
                    const ChainSummaries& chains) {
  stream.launch(merge_chains, {ceil_div(live.capacity, kMergeThreads / gpu::kWarpSize), kMergeThreads}, pass, live,
                chains);
  sum_losses(stream, pass);
}

void finish_sharded_forward(const gpu::Stream& stream, const Forward& pass) {
  stream.launch(merge_ranks, {ceil_div(pass.problem.tokens, kMergeThreads), kMergeThreads}, pass);
  sum_losses(stream, pass);
}

void sum_bias_gradient(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live,
                       const Matrix<float>& bias_terms, int first_col) {
  stream.launch(sum_columns, {ceil_div(bias_terms.cols, gpu::kWarpSize), kColumnWarps * gpu::kWarpSize}, bias_terms,
                live.summary, pass.grad_bias, pass.problem.bias.dtype, first_col);
}

}  // namespace arcweld::head
