// The two passes over the kept logits.
#include "cuda/pack.cuh"
#include "cuda/with_element.cuh"
#include "head/distill/epilogues.cuh"

namespace arcweld::head::distill {
namespace {

constexpr int kThreads = 128;

// Four lanes own one chain of one row, and each has the columns that it would in a fragment.
template <class Pair>
__global__ void __launch_bounds__(kThreads)
    mix_chains(const Objective objective, const Row* saved, LiveTokens live, Kept kept, int vocab, int chain_cols,
               Matrix<MixtureSums> chains) {
  constexpr int kStep = 2 * kLanesPerRow;
  constexpr int kSteps = Kept::kGroup / kStep;
  gpu::await_previous_kernel();
  const int64_t index = (int64_t{gpu::block_index()} * kThreads + gpu::thread_index()) / kLanesPerRow;
  const auto row = static_cast<int>(index / chains.cols);
  const auto chain = static_cast<int>(index % chains.cols);
  const bool is_live = row < live.summary->count;

  MixtureSums sums;
  if (is_live) {
    const Row whole = saved[live.token_of_row[row]];
    const int end = min(vocab, (chain + 1) * chain_cols);
#pragma unroll 1
    for (int col = chain * chain_cols; col < end; col += Kept::kGroup) {
      gpu::Vector<Pair, 2> loaded[kSteps];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) loaded[i] = *kept.at<Pair, 2>(row, col + i * kStep + 2 * own_row());
      const Unshift unshift(objective, whole, kept.maxima.at(row)[col / Kept::kGroup]);
#pragma unroll
      for (const auto& pairs : loaded) {
#pragma unroll
        for (const Pair& pair : pairs.values) sums.add(objective.mixture, unshift(pair.unpack()));
      }
    }
  }
  sums = across_row(sums);
  if (is_live && own_row() == 0) chains.at(row)[chain] = sums;
}

constexpr int kRows = LiveTokens::kRowsPerBiasTerm;
constexpr int kOwnCols = 8;
constexpr int kBlockCols = kThreads * kOwnCols;

// A thread's columns of one row.
template <class Pairs>
ARCWELD_DEVICE void differentiate(const Objective& objective, const Slopes slopes, const Pairs& pairs, float2 maxima,
                                  float (&dz)[kOwnCols]) {
  const bool is_swapped = objective.teacher_weighs();
  const Unshift unshift(objective, slopes.row, is_swapped ? float2{maxima.y, maxima.x} : maxima);
  objective.differentiate(slopes, slopes.on_entropy != 0, [&](const auto& change) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
      const LogPair logs = pairs.values[c].unpack();
      dz[c] = change(unshift(is_swapped ? LogPair{logs.second, logs.first} : logs), dz[c]);
    }
  });
}

// A block owns 32 of backward's packed rows by 1,024 columns, and a thread eight of those columns.
template <class Pair, Kind kKind>
__global__ void __launch_bounds__(kThreads, 5)
    restore_slab(Objective objective, const Slopes* slopes, LiveTokens live, Kept kept, Slab slab, DType dtype) {
  using Pairs = gpu::Vector<Pair, kOwnCols>;
  constexpr int kLoadsInFlight = 128 / sizeof(Pairs);
  objective.kind = kKind;
  __shared__ alignas(Slopes) std::byte storage[kRows * sizeof(Slopes)];
  __shared__ int kept_rows[kRows];
  auto* const own_slopes = reinterpret_cast<Slopes*>(storage);
  const int blocks_across = ceil_div(slab.cols, kBlockCols);
  const int term_row = gpu::block_index() / blocks_across;
  const int first_row = term_row * kRows;
  const int col = gpu::block_index() % blocks_across * kBlockCols + gpu::thread_index() * kOwnCols;
  gpu::await_previous_kernel();

  const int count = live.summary->count;
  if (term_row >= LiveTokens::bias_term_rows(count)) return;
  if (const int r = gpu::thread_index(); r < kRows) {
    const bool is_live = first_row + r < count;
    own_slopes[r] = is_live ? slopes[first_row + r].times(live.summary->dz_scale) : Slopes{};
    kept_rows[r] = is_live ? kept.row_of_token[live.token_of_row[first_row + r]] : LiveTokens::kSkipped;
  }
  __syncthreads();
  if (col >= slab.cols) return;

  const int kept_col = slab.first + col;
  float sums[kOwnCols] = {};
#pragma unroll 1
  for (int batch = 0; batch < kRows; batch += kLoadsInFlight) {
    Pairs loaded[kLoadsInFlight] = {};
    float2 maxima[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = kept_rows[batch + i];
      if (row < 0) continue;
      loaded[i] = *kept.at<Pair, kOwnCols>(row, kept_col);
      maxima[i] = kept.maxima.at(row)[kept_col / Kept::kGroup];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      float dz[kOwnCols] = {};
      differentiate(objective, own_slopes[batch + i], loaded[i], maxima[i], dz);
#pragma unroll
      for (int c = 0; c < kOwnCols; ++c) sums[c] += dz[c];
      if (const int64_t row = first_row + batch + i; row < live.capacity) {
        gpu::with_element(dtype, [&]<class T>(T) {
          using Pack = gpu::Pack<T, kOwnCols>;
          *reinterpret_cast<Pack*>(static_cast<T*>(slab.dz) + row * slab.pitch + col) = Pack::rounded(dz);
        });
      }
    }
  }
  if (slab.bias_terms.data == nullptr) return;
#pragma unroll
  for (int c = 0; c < kOwnCols; ++c) slab.bias_terms.at(term_row)[col + c] = sums[c];
}

template <Kind kKind>
auto* restore_kernel(bool is_packed) {
  return is_packed ? restore_slab<PackedPair<kKind == Kind::kReverseKl>, kKind> : restore_slab<LogPair, kKind>;
}

}  // namespace

void mix_kept(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, int chain_cols,
              const Matrix<MixtureSums>& chains) {
  const Operands& student = pass.problem.student;
  const Kept kept(pass.problem, pass.kept);
  const int64_t blocks = ceil_div(int64_t{chains.rows} * chains.cols * kLanesPerRow, kThreads);
  stream.launch(kept.is_packed ? mix_chains<PackedPair<false>> : mix_chains<LogPair>, {blocks, kThreads},
                pass.problem.objective, pass.results.saved, live, kept, student.vocab, chain_cols, chains);
}

void restore_dz(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Slopes* slopes,
                const Slab& slab) {
  const Operands& student = pass.problem.student;
  const Kept kept(pass.problem, pass.kept);
  const int64_t blocks = int64_t{LiveTokens::bias_term_rows(live.capacity)} * ceil_div(slab.cols, kBlockCols);
  const Objective& objective = pass.problem.objective;
  auto* kernel = restore_kernel<Kind::kForwardKl>(kept.is_packed);  // Cross-entropy has its gradient.
  if (objective.kind == Kind::kReverseKl) kernel = restore_kernel<Kind::kReverseKl>(kept.is_packed);
  if (objective.kind == Kind::kJsd) kernel = restore_kernel<Kind::kJsd>(kept.is_packed);
  stream.launch(kernel, {blocks, kThreads}, objective, slopes, live, kept, slab, student.hidden.dtype);
}

}  // namespace arcweld::head::distill
