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

constexpr int kVectorsAcross = 8;
constexpr int kRowGroups = 64;
constexpr int kColumnThreads = kVectorsAcross * kRowGroups;

template <class T>
constexpr int kBlockCols = kVectorsAcross * gpu::kVectorSize<T>;

// A block owns 128 bytes of every row. A thread sums 16 of them over every 64th row, and then one column of those sums.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    sum_columns(Matrix<T> dz, const LiveSummary* summary, void* gradient, DType gradient_dtype, int first_col) {
  constexpr int kVector = gpu::kVectorSize<T>;
  __shared__ float group_sums[kRowGroups][kBlockCols<T>];
  gpu::await_previous_kernel();

  const int group = gpu::thread_index() / kVectorsAcross;
  const int own_col = gpu::thread_index() % kVectorsAcross * kVector;
  const int block_col = gpu::block_index() * kBlockCols<T>;
  const int rows = block_col + own_col < dz.cols ? summary->count : 0;
  float sums[kVector] = {};
#pragma unroll 4
  for (int row = group; row < rows; row += kRowGroups) {
    const auto vector = *reinterpret_cast<const gpu::Vector<T>*>(dz.at(row, block_col + own_col));
#pragma unroll
    for (int i = 0; i < kVector; ++i) sums[i] += static_cast<float>(vector.values[i]);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) group_sums[group][own_col + i] = sums[i];
  __syncthreads();

  const int col = gpu::thread_index();
  if (col >= kBlockCols<T> || block_col + col >= dz.cols) return;
  float total = 0;
  for (const auto& group_sum : group_sums) total += group_sum[col];
  gpu::store_float(gradient, gradient_dtype, first_col + block_col + col, total * summary->gradient_factor);
}

}  // namespace

void finish_forward(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live,
                    const Matrix<PartialSum>& partial_sums, const float* target_scores) {
  stream.launch(merge_chains, {ceil_div(live.capacity, kMergeThreads / gpu::kWarpSize), kMergeThreads}, live,
                partial_sums, target_scores, pass.problem.map, pass.logp, pass.normalizers);
}

template <class T>
void sum_bias_gradient(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Matrix<T>& dz,
                       int first_col) {
  stream.launch(sum_columns<T>, {ceil_div(dz.cols, kBlockCols<T>), kColumnThreads}, dz, live.summary, pass.grad_bias,
                pass.problem.bias.dtype, first_col);
}

template void sum_bias_gradient(const gpu::Stream&, const Backward&, const LiveTokens&, const Matrix<float>&, int);
template void sum_bias_gradient(const gpu::Stream&, const Backward&, const LiveTokens&, const Matrix<gpu::Float16>&,
                                int);
template void sum_bias_gradient(const gpu::Stream&, const Backward&, const LiveTokens&, const Matrix<gpu::BFloat16>&,
                                int);

}  // namespace arcweld::head
