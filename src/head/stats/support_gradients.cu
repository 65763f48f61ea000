// The gradients of a support alone. Each of their rows is a sum of a few rows of the other operand, in a fixed order.
#include "core/long_sum.h"
#include "head/stats/row_pieces.cuh"
#include "head/stats/support.h"
#include "head/stats/term_columns.cuh"

namespace arcweld::head {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * gpu::kWarpSize;

// A thread's piece of the sum of every `step`-th term times its row of `source`.
template <class Pieces, int kLoadsInFlight>
ARCWELD_DEVICE void sum_rows(const Rows& source, const Term* terms, int count, int step, int col,
                             float (&sums)[Pieces::kSize]) {
  float totals[Pieces::kSize] = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
  const auto term_at = [&](int index) { return index < count ? terms[index] : Term{0, -1}; };
  Term batch[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) batch[i] = term_at(i * step);
  for (int first = 0, chain = 0; first < count; first += kLoadsInFlight * step) {
    typename Pieces::Piece loaded[kLoadsInFlight] = {};
    float dz[kLoadsInFlight];
    // The next batch's terms travel with this one's rows, which halves the time of a long list.
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = batch[i].index;
      if (row >= 0) loaded[i] = Pieces::load(source, source.row<typename Pieces::Element>(row), col);
      dz[i] = batch[i].dz;
      batch[i] = term_at(first + (kLoadsInFlight + i) * step);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < Pieces::kSize; ++j) sums[j] = fmaf(dz[i], loaded[i][j], sums[j]);
    }
    chain += kLoadsInFlight;
    if (chain % kLongestChain != 0) continue;
#pragma unroll
    for (int j = 0; j < Pieces::kSize; ++j) carry_over(sums[j], totals[j]);
  }
#pragma unroll
  for (int j = 0; j < Pieces::kSize; ++j) sums[j] += totals[j];
}

template <class Pieces>
ARCWELD_INLINE int warps_across(int width) {
  return ceil_div(width, Pieces::kWarpCols);
}

// A warp owns some columns of a token's row.
template <class Pieces>
__global__ void __launch_bounds__(kThreads)
    sum_hidden_gradient(const __grid_constant__ Operands head, ListedDz listed, Gradient gradient) {
  gpu::await_previous_kernel();
  const int across = warps_across<Pieces>(head.width);
  const int64_t warp = int64_t{gpu::block_index()} * kWarps + gpu::warp_index();
  const auto token = static_cast<int>(warp / across);
  const int col = static_cast<int>(warp % across) * Pieces::kWarpCols + gpu::lane_index() * Pieces::kSize;
  if (token >= head.tokens || col >= head.width) return;
  float sums[Pieces::kSize];
  sum_rows<Pieces, 8>(head.weight, listed.terms.at(token), listed.rows[token].terms, 1, col, sums);
  Pieces::store(gradient, false, token, head.width, col, sums);
}

// A block owns a warp's columns of a crowded row at a time. Its warps share the terms.
template <class Pieces>
__global__ void __launch_bounds__(kThreads)
    sum_crowded_rows(const __grid_constant__ Operands head, TermColumns columns, Gradients gradients) {
  __shared__ float parts[kWarps][Pieces::kSize][gpu::kWarpSize];
  gpu::await_previous_kernel();
  const int warp = gpu::warp_index();
  const int lane = gpu::lane_index();
  const int across = warps_across<Pieces>(head.width);
  for (int64_t job = gpu::block_index(); job < int64_t{columns.totals->crowded} * across; job += gpu::block_count()) {
    const int row = columns.crowded[job / across];
    const int col = static_cast<int>(job % across) * Pieces::kWarpCols + lane * Pieces::kSize;
    float sums[Pieces::kSize];
    const int count = col < head.width ? columns.sizes[row] - warp : 0;
    sum_rows<Pieces, 8>(head.hidden, columns.of(row) + warp, count, kWarps, col, sums);
#pragma unroll
    for (int j = 0; j < Pieces::kSize; ++j) parts[warp][j][lane] = sums[j];
    __syncthreads();
    if (warp == 0 && col < head.width) {
#pragma unroll
      for (int j = 0; j < Pieces::kSize; ++j) {
        for (int other = 1; other < kWarps; ++other) sums[j] += parts[other][j][lane];
      }
      Pieces::store(gradients.weight, gradients.accumulate, row, head.width, col, sums);
    }
    __syncthreads();
  }
}

// For a warp, each of whose lanes takes a term to its place.
ARCWELD_DEVICE void sort_few(const Term* terms, int count, Term* sorted) {
  const Term own = gpu::lane_index() < count ? terms[gpu::lane_index()] : Term{};
  int place = 0;
  for (int lane = 0; lane < count; ++lane) place += __shfl_sync(gpu::kAllLanes, own.index, lane) < own.index ? 1 : 0;
  if (gpu::lane_index() < count) sorted[place] = own;
  __syncwarp();
}

// A warp owns a row of the weight. It writes the bias's gradient and, unless the row is crowded, the weight's. Most
// rows have no terms, so the kernel's time is that of writing zeros.
template <class Pieces>
__global__ void __launch_bounds__(kThreads)
    sum_weight_rows(const __grid_constant__ Operands head, TermColumns columns, Gradients gradients) {
  __shared__ Term sorted[kWarps][TermColumns::kFewTerms];
  gpu::await_previous_kernel();
  const int row = gpu::warp_index_in_grid();
  if (row >= columns.columns) return;
  const int count = columns.sizes[row];
  const bool is_crowded = count > TermColumns::kFewTerms;
  Term* few = sorted[gpu::warp_index()];
  if (count > 0 && !is_crowded) sort_few(columns.of(row), count, few);

  if (const Gradient& bias = gradients.bias; bias.is_wanted()) {
    const Term* terms = is_crowded ? columns.of(row) : few;
    double sum = 0;
    team::for_each(count, [&](int index) { sum += terms[index].dz; });
    sum = gpu::warp_sum(sum);
    if (gpu::lane_index() == 0) {
      if (gradients.accumulate) sum += static_cast<const float*>(bias.data)[row];
      gpu::store_float(bias.data, bias.dtype, row, static_cast<float>(sum));
    }
  }
  if (is_crowded || !gradients.weight.is_wanted()) return;
  for (int col = gpu::lane_index() * Pieces::kSize; col < head.width; col += Pieces::kWarpCols) {
    float sums[Pieces::kSize];
    sum_rows<Pieces, 2>(head.hidden, few, count, 1, col, sums);
    Pieces::store(gradients.weight, gradients.accumulate, row, head.width, col, sums);
  }
}

}  // namespace

void multiply_terms(const Backward& pass, Arena& arena, const Site& site) {
  const Operands& head = pass.problem;
  const Gradients& gradients = pass.gradients;
  std::optional<TermColumns> columns;
  if (gradients.weight.is_wanted() || gradients.bias.is_wanted()) {
    columns.emplace(pass.listed, static_cast<int>(head.weight.count), arena);
  }
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  with_pieces(head, gradients, [&]<class Pieces>(Pieces) {
    if (gradients.hidden.is_wanted()) {
      const int64_t warps = int64_t{head.tokens} * warps_across<Pieces>(head.width);
      stream.launch(sum_hidden_gradient<Pieces>, {ceil_div(warps, kWarps), kThreads}, head, pass.listed,
                    gradients.hidden);
    }
    if (!columns) return;
    columns->fill(stream, pass.listed);
    if (gradients.weight.is_wanted()) {
      const int64_t blocks = 4 * int64_t{gpu::multiprocessor_count(head.device)};
      stream.launch(sum_crowded_rows<Pieces>, {blocks, kThreads}, head, *columns, gradients);
    }
    stream.launch(sum_weight_rows<Pieces>, {ceil_div(columns->columns, kWarps), kThreads}, head, *columns, gradients);
  });
}

}  // namespace arcweld::head
