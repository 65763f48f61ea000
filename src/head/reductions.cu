#include "head/epilogues.cuh"
#include "head/reductions.cuh"

namespace arcweld::head {
namespace {

constexpr int kMergeThreads = 256;

// A warp owns a token. The order of the merges depends on the number of chains alone, so on V alone.
__global__ void __launch_bounds__(kMergeThreads)
    merge_chains(LiveTokens live, Matrix<PartialSum> partial_sums, const float* target_scores, ScoreMap map,
                 float* logp, Normalizer* normalizers) {
  gpu::await_previous_kernel();
  const int token = gpu::warp_index_in_grid();
  if (token >= live.capacity) return;

  const int row = live.row_of_token[token];
  Normalizer normalizer;
  float result = row == LiveTokens::kBadTarget ? kNaN : 0;
  if (row >= 0) {
    const float target_score = target_scores[row];
    PartialSum total;
#pragma unroll 4
    for (int chain = gpu::lane_index(); chain < partial_sums.cols; chain += gpu::kWarpSize) {
      total.merge(*partial_sums.at(row, chain), map);
    }
    merge_lanes<gpu::kWarpSize>(total, map);
    normalizer = Normalizer::of(total);
    result = normalizer.log_probability(target_score, map);
  }
  if (gpu::lane_index() > 0) return;
  logp[token] = result;
  if (normalizers != nullptr) normalizers[token] = normalizer;
}

constexpr int kColumnWarps = 8;

// A block owns 32 columns, one for each lane. A warp sums every eighth row.
__global__ void __launch_bounds__(kColumnWarps* gpu::kWarpSize)
    sum_columns(Matrix<float> terms, const LiveSummary* summary, void* gradient, DType gradient_dtype, int first_col) {
  __shared__ float sums[kColumnWarps][gpu::kWarpSize];
  gpu::await_previous_kernel();

  const int col = gpu::block_index() * gpu::kWarpSize + gpu::lane_index();
  const int rows = col < terms.cols ? MakeDz::warp_sum_rows(summary->count) : 0;
  float sum = 0;
#pragma unroll 8
  for (int row = gpu::warp_index(); row < rows; row += kColumnWarps) sum += *terms.at(row, col);
  sums[gpu::warp_index()][gpu::lane_index()] = sum;
  __syncthreads();

  if (gpu::warp_index() > 0 || col >= terms.cols) return;
  for (int warp = 1; warp < kColumnWarps; ++warp) sum += sums[warp][gpu::lane_index()];
  gpu::store_float(gradient, gradient_dtype, first_col + col, sum * summary->gradient_factor);
}

}  // namespace

void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live,
                    const Matrix<PartialSum>& partial_sums, const float* target_scores) {
  stream.launch(merge_chains, {ceil_div(live.capacity, kMergeThreads / gpu::kWarpSize), kMergeThreads}, live,
                partial_sums, target_scores, pass.problem.map, pass.logp, pass.normalizers);
}

void sum_bias_gradient(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live,
                       const Matrix<float>& warp_sums, int first_col) {
  stream.launch(sum_columns, {ceil_div(warp_sums.cols, gpu::kWarpSize), kColumnWarps * gpu::kWarpSize}, warp_sums,
                live.summary, pass.grad_bias, pass.problem.bias.dtype, first_col);
}

}  // namespace arcweld::head
