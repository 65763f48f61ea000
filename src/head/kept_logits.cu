#include "cuda/pack.cuh"
#include "head/kept_logits.cuh"

namespace arcweld::head {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = LiveTokens::kRowsPerBiasTerm;
constexpr int kOwnCols = gpu::kVectorSize<gpu::Float16>;
constexpr int kBlockCols = kThreads * kOwnCols;
constexpr int kLoadsInFlight = 8;

struct Row {
  TokenSlopes token{};
  int kept_row = -1;  // For the padding that follows the live rows.
  float target_dz = 0;
};

ARCWELD_DEVICE Row read_row(const LiveTokens& live, const Kept& kept, const ScoreMap& map, int index) {
  Row row{.token = live.rows[index], .kept_row = kept.row_of_token[live.token_of_row[index]]};
  TokenSlopes& token = row.token;
  token.slopes = token.slopes.times(live.summary->dz_scale);
  if (token.target >= 0) {
    row.target_dz = token.slopes.at_target(kept.target_scores[row.kept_row], token.normalizer, token.map(map));
  }
  return row;
}

// A thread's columns of one row.
struct Piece {
  uint4 logs{};
  float max = 0;
};

ARCWELD_DEVICE Piece load(const Kept& kept, int row, int col) {
  if (row < 0) return {};
  return {__ldcs(reinterpret_cast<const uint4*>(kept.logits.at(row) + col)), kept.maxima.at(row)[col / Kept::kGroup]};
}

template <bool kPlain>
ARCWELD_DEVICE void differentiate(const Row& row, const ScoreMap& map, const Piece& piece, int first_col,
                                  const bool (&is_allowed)[kOwnCols], float (&dz)[kOwnCols]) {
  const TokenSlopes token = row.token;
  const auto& logs = reinterpret_cast<const gpu::Vector<gpu::Float16>&>(piece.logs);
  const float shift = token.normalizer.log2_probability(piece.max, map);
  const float score_step = fast_reciprocal(map.log2_factor);
#pragma unroll
  for (int i = 0; i < kOwnCols; ++i) {
    const float log = logs.values[i];
    const float probability = fast_exp2(log + shift);
    dz[i] = kPlain ? token.slopes.plain_dz(probability) : token.slopes.dz(probability, log + shift, is_allowed[i]);
    if (!kPlain && map.is_capped()) dz[i] *= ScoreMap::cap_derivative(fmaf(log, score_step, piece.max));
  }
  if (const int step = token.target - first_col; step >= 0 && step < kOwnCols) {
#pragma unroll
    for (int i = 0; i < kOwnCols; ++i) dz[i] = i == step ? row.target_dz : dz[i];
  }
}

// A block owns 32 of backward's packed rows by 1,024 columns, and a thread eight of those columns.
template <class T, bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain ? 5 : 4) restore_slab(LiveTokens live, Kept kept, Slab slab) {
  using Pack = gpu::Pack<T, kOwnCols>;
  const ScoreMap& map = slab.columns.map;
  auto& rows = gpu::dynamic_shared<Row[kRows]>();
  const int blocks_across = ceil_div(slab.columns.count, kBlockCols);
  const int term_row = gpu::block_index() / blocks_across;
  const int first_row = term_row * kRows;
  const int col = gpu::block_index() % blocks_across * kBlockCols + gpu::thread_index() * kOwnCols;
  gpu::await_previous_kernel();

  const int count = live.summary->count;
  if (term_row >= LiveTokens::bias_term_rows(count)) return;
  if (const int r = gpu::thread_index(); r < kRows) {
    rows[r] = first_row + r < count ? read_row(live, kept, map, first_row + r) : Row{};
  }
  __syncthreads();
  if (col >= slab.columns.count) return;

  const int kept_col = slab.columns.first + col;
  // The kept logits can't say this: fp16 rounds a very unlikely token to -inf too.
  bool is_allowed[kOwnCols];
#pragma unroll
  for (int c = 0; c < kOwnCols; ++c) is_allowed[c] = kPlain || slab.columns.bias_at(col + c) != -kInfinity;
  float sums[kOwnCols] = {};
#pragma unroll 1
  for (int batch = 0; batch < kRows; batch += kLoadsInFlight) {
    Piece loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = load(kept, rows[batch + i].kept_row, kept_col);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const Row& row = rows[batch + i];
      float dz[kOwnCols];
      differentiate<kPlain>(row, row.token.map(map), loaded[i], kept_col, is_allowed, dz);
#pragma unroll
      for (int c = 0; c < kOwnCols; ++c) sums[c] += dz[c];
      if (const int64_t index = first_row + batch + i; index < live.capacity) {
        *reinterpret_cast<Pack*>(static_cast<T*>(slab.dz) + index * slab.pitch + col) = Pack::rounded(dz);
      }
    }
  }
  if (slab.bias_terms.data == nullptr) return;
#pragma unroll
  for (int c = 0; c < kOwnCols; ++c) slab.bias_terms.at(term_row)[col + c] = sums[c];
}

}  // namespace

void restore_dz(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Slab& slab) {
  const Problem& problem = pass.problem;
  const int64_t blocks = int64_t{LiveTokens::bias_term_rows(live.capacity)} * ceil_div(slab.columns.count, kBlockCols);
  gpu::with_16_bit_type(problem.hidden.dtype, [&]<class T>(T) {
    stream.launch(pass.is_plain() ? restore_slab<T, true> : restore_slab<T, false>,
                  {blocks, kThreads, kRows * sizeof(Row)}, live, Kept(problem, pass.kept), slab);
  });
}

}  // namespace arcweld::head
