#include "cuda/pack.cuh"
#include "head/kept_logs.cuh"

namespace arcweld::head {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = LiveTokens::kRowsPerBiasTerm;
constexpr int kLoadsInFlight = 8;
template <class T>
constexpr int kOwnCols = gpu::kVectorSize<T>;

struct Restoration {
  LiveTokens live;
  const TokenSlopes* rows;
  Kept kept;
  Columns columns;
  softmax::ClassWeights class_weights;  // By column, if smoothing needs them.
  Slab slab;

  [[nodiscard]] ARCWELD_DEVICE float weight_at(int col) const {
    return class_weights.are_given ? class_weights[col] : 1.0F;
  }
};

struct Row {
  TokenSlopes token{};
  int kept_row = -1;  // For the padding that follows the live rows.
  float target_dz = 0;
};

ARCWELD_DEVICE Row read_row(const Restoration& job, int index) {
  Row row{.token = job.rows[index], .kept_row = job.kept.row_of_token[job.live.token_of_row[index]]};
  TokenSlopes& token = row.token;
  token.slopes = token.slopes.times(job.live.summary->dz_scale);
  if (token.target >= 0) {
    row.target_dz = token.slopes.for_class(job.weight_at(token.target - job.slab.first))
                        .at_target(job.kept.target_scores[row.kept_row], token.normalizer, token.map(job.columns.map));
  }
  return row;
}

// A thread's columns of one row.
struct Piece {
  uint4 logs{};
  float max = 0;
};

template <class Stored>
ARCWELD_DEVICE Piece load(const Kept& kept, int row, int col) {
  if (row < 0) return {};
  return {__ldcs(reinterpret_cast<const uint4*>(kept.logits<Stored>().at(row) + col)),
          kept.notes.at(row)[col / Kept::kGroup]};
}

// `shares` are each column's part in label smoothing.
template <class Stored, bool kPlain, int kCols>
ARCWELD_DEVICE void differentiate(const Row& row, const ScoreMap& map, const Piece& piece, int first_col,
                                  const float (&shares)[kCols], float (&dz)[kCols]) {
  const TokenSlopes token = row.token;
  const auto& logs = reinterpret_cast<const gpu::Vector<Stored>&>(piece.logs);
  const float shift = token.normalizer.log2_probability(piece.max, map);
  const float score_step = fast_reciprocal(map.log2_factor);
#pragma unroll
  for (int i = 0; i < kCols; ++i) {
    const float log = logs.values[i];
    const float probability = fast_exp2(log + shift);
    dz[i] = kPlain ? token.slopes.plain_dz(probability)
                   : token.slopes.for_class(shares[i]).dz(probability, log + shift, true);
    if (!kPlain && map.is_capped()) dz[i] *= ScoreMap::cap_derivative(fmaf(log, score_step, piece.max));
  }
  if (const int step = token.target - first_col; step >= 0 && step < kCols) {
#pragma unroll
    for (int i = 0; i < kCols; ++i) dz[i] = i == step ? row.target_dz : dz[i];
  }
}

// A block owns 32 of backward's packed rows by 2 KiB of their columns, and a thread 16 bytes of those.
template <class T, bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain ? 5 : 4) restore_slab(const __grid_constant__ Restoration job) {
  using Stored = KeepLogs<T>::Stored;
  constexpr int kCols = kOwnCols<T>;
  constexpr int kBlockCols = kThreads * kCols;
  using Pack = gpu::Pack<T, kCols>;
  const LiveTokens& live = job.live;
  const Slab& slab = job.slab;
  auto& rows = gpu::dynamic_shared<Row[kRows]>();
  const int blocks_across = ceil_div(slab.cols, kBlockCols);
  const int term_row = gpu::block_index() / blocks_across;
  const int first_row = term_row * kRows;
  const int col = gpu::block_index() % blocks_across * kBlockCols + gpu::thread_index() * kCols;
  gpu::await_previous_kernel();

  const int count = live.summary->count;
  if (term_row >= LiveTokens::bias_term_rows(count)) return;
  if (const int r = gpu::thread_index(); r < kRows) {
    rows[r] = first_row + r < count ? read_row(job, first_row + r) : Row{};
  }
  __syncthreads();
  if (col >= slab.cols) return;

  const int kept_col = slab.first + col;
  // The kept logits can't say this: fp16 rounds a very unlikely token to -inf too.
  float shares[kCols];
#pragma unroll
  for (int c = 0; c < kCols; ++c)
    shares[c] = kPlain || job.columns.bias_at(col + c) == -kInfinity ? 0 : job.weight_at(col + c);
  float sums[kCols] = {};
#pragma unroll 1
  for (int batch = 0; batch < kRows; batch += kLoadsInFlight) {
    Piece loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = load<Stored>(job.kept, rows[batch + i].kept_row, kept_col);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const Row& row = rows[batch + i];
      float dz[kCols];
      differentiate<Stored, kPlain>(row, row.token.map(job.columns.map), loaded[i], kept_col, shares, dz);
#pragma unroll
      for (int c = 0; c < kCols; ++c) sums[c] += dz[c];
      if (const int64_t index = first_row + batch + i; index < live.capacity) {
        *reinterpret_cast<Pack*>(static_cast<T*>(slab.dz) + index * slab.pitch + col) = Pack::rounded(dz);
      }
    }
  }
  if (slab.bias_terms.data == nullptr) return;
#pragma unroll
  for (int c = 0; c < kCols; ++c) slab.bias_terms.at(term_row)[col + c] = sums[c];
}

}  // namespace

void restore_dz(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const TokenSlopes* rows,
                const Slab& slab) {
  const Problem& problem = pass.problem;
  const Columns columns = Columns::of(problem, problem.asked.map, slab.first, slab.cols);
  const Restoration job{live, rows, pass.kept, columns, pass.column_weights(slab.first), slab};
  gpu::with_float_type(problem.hidden.dtype, [&]<class T>(T) {
    const int64_t blocks =
        int64_t{LiveTokens::bias_term_rows(live.capacity)} * ceil_div(slab.cols, kThreads * kOwnCols<T>);
    stream.launch(pass.is_plain() ? restore_slab<T, true> : restore_slab<T, false>,
                  {blocks, kThreads, kRows * sizeof(Row)}, job);
  });
}

}  // namespace arcweld::head
