#include "cuda/reduce.cuh"
#include "head/reductions.cuh"

namespace arcweld::head {
namespace {

constexpr int kMergeThreads = 256;

// One block. A thread owns every 256th column.
__global__ void __launch_bounds__(kMergeThreads)
    sum_allowed_weights(Columns columns, softmax::ClassWeights weights, float* sum) {
  __shared__ double parts[kMergeThreads / gpu::kWarpSize];
  gpu::await_previous_kernel();
  double own = 0;
#pragma unroll 8
  for (int col = gpu::thread_index(); col < columns.count; col += kMergeThreads) {
    own += columns.bias_at(col) == -kInfinity ? 0 : weights[col];
  }
  own = gpu::warp_sum(own);
  if (gpu::lane_index() == 0) parts[gpu::warp_index()] = own;
  __syncthreads();
  if (gpu::thread_index() > 0) return;
  for (int warp = 1; warp < kMergeThreads / gpu::kWarpSize; ++warp) own += parts[warp];
  *sum = static_cast<float>(own);
}

// A warp owns a token. The order of the merges depends on the number of chains alone, so on V alone.
__global__ void __launch_bounds__(kMergeThreads) merge_chains(const __grid_constant__ Forward pass, LiveTokens live,
                                                              const TokenSlopes* rows, ChainSummaries chains) {
  gpu::await_previous_kernel();
  const int token = gpu::warp_index_in_grid();
  if (token >= live.capacity) return;

  Summary total;
  if (const int row = live.row_of_token[token]; row >= 0) {
    const ScoreMap map = rows[row].map(pass.problem.asked.map);
    if (rows[row].target >= 0) total.target_score = chains.target_scores[row];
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
    if (chains.allowed_weight != nullptr) {
      const float own = pass.results.objective.class_weights[pass.problem.first_token + rows[row].target];
      total.weight = *chains.allowed_weight - (total.target_score == -kInfinity ? 0 : own);
    }
  }
  if (gpu::lane_index() == 0) pass.conclude(token, total);
}

// A thread owns a token.
__global__ void __launch_bounds__(kMergeThreads) merge_ranks(const __grid_constant__ Forward pass) {
  gpu::await_previous_kernel();
  const int token = gpu::block_index() * kMergeThreads + gpu::thread_index();
  if (token < pass.problem.tokens) pass.merge_ranks(token);
}

void sum_losses(const gpu::Stream& stream, const Forward& pass) {
  if (!pass.ends_in_sum()) return;
  softmax::reduce_losses(stream, pass.sum.reducer, pass.sum.partials, pass.results.loss, pass.sum.result, nullptr);
}

}  // namespace

void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, const TokenSlopes* rows,
                    const ChainSummaries& chains) {
  if (const Problem& problem = pass.problem; chains.allowed_weight != nullptr) {
    stream.launch(sum_allowed_weights, {1, kMergeThreads}, Columns::of(problem, problem.asked.map, 0, problem.vocab),
                  pass.results.objective.class_weights.from(problem.first_token), chains.allowed_weight);
  }
  stream.launch(merge_chains, {ceil_div(live.capacity, kMergeThreads / gpu::kWarpSize), kMergeThreads}, pass, live,
                rows, chains);
  sum_losses(stream, pass);
}

void finish_sharded_forward(const gpu::Stream& stream, const Forward& pass) {
  stream.launch(merge_ranks, {ceil_div(pass.problem.tokens, kMergeThreads), kMergeThreads}, pass);
  sum_losses(stream, pass);
}

}  // namespace arcweld::head
