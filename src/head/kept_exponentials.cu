#include "cuda/pack.cuh"
#include "head/kept_exponentials.cuh"

namespace arcweld::head {
namespace {

using gpu::BFloat16;

constexpr int kThreads = 256;

// No exponential exceeds 2^64, and no target's entry 2^96. That leaves fp32 room for their products with the weight,
// and bf16 for the hidden states times a factor.
constexpr float kFarthestOffset = 64;
constexpr float kLeastFactor = 0x1p-96F;

gpu::Grid warp_for_each(int count) { return {ceil_div(count, kThreads / gpu::kWarpSize), kThreads}; }

// A warp owns a row. Another rank's target gives way to any column of ours.
__global__ void __launch_bounds__(kThreads)
    score_targets(const __grid_constant__ Problem problem, Columns columns, LiveTokens live,
                  Matrix<const BFloat16> hidden, Matrix<const BFloat16> weight, float* offsets, int* rows_to_redo) {
  gpu::await_previous_kernel();
  const int row = gpu::warp_index_in_grid();
  if (row == 0 && gpu::lane_index() == 0) *rows_to_redo = 0;
  if (row >= live.summary->count) return;

  const int col = max(problem.column_of(problem.asked[live.token_of_row[row]].target), 0);
  float sum = 0;
#pragma unroll 16
  for (int i = gpu::lane_index(); i < hidden.cols; i += gpu::kWarpSize) {
    sum = fmaf(hidden.at(row)[i], *weight.at(col, i), sum);
  }
  const float bias = columns.bias_at(col);
  const float raw = gpu::warp_sum(sum) + (bias == -kInfinity ? 0 : bias);
  if (gpu::lane_index() == 0) offsets[row] = columns.map.is_capped() ? columns.map.cap(raw) : raw;
}

// A thread owns a row.
__global__ void __launch_bounds__(kThreads)
    check_offsets(const __grid_constant__ Forward pass, LiveTokens live, int* rows_to_redo) {
  gpu::await_previous_kernel();
  const int row = gpu::block_index() * kThreads + gpu::thread_index();
  const int count = live.summary->count;
  if (row >= count) return;

  const int token = live.token_of_row[row];
  const Summary* own = pass.exchange.own;
  const float best_score = pass.exchange.only_summarizes ? fmaxf(own[token].max, own[token].target_score)
                                                         : pass.results.saved.load(token).normalizer.max;
  float& offset = pass.kept.notes.data[row];
  // No offset would help a row whose scores are all banned, or infinite, or NaN.
  if (!(fabsf(best_score) < -kLowest)) return;
  if (fabsf(pass.problem.asked[token].map.log2_below(best_score, offset)) <= kFarthestOffset) return;
  offset = best_score;
  *rows_to_redo = count;
}

// A warp owns a token.
__global__ void __launch_bounds__(kThreads) settle_rows(const __grid_constant__ Forward pass) {
  gpu::await_previous_kernel();
  const int token = gpu::warp_index_in_grid();
  const Kept& kept = pass.kept;
  const int row = token < pass.problem.tokens ? kept.row_of_token[token] : LiveTokens::kSkipped;
  if (row < 0) return;

  BFloat16* exponentials = kept.logits<BFloat16>().at(row);
  const auto [target, map] = pass.problem.asked[token];
  const Distribution whole = pass.results.saved.load(token).distribution();
  if (!isfinite(whole.normalizer.log2_sum)) {
    // The NaN moves to the factor, where an upstream gradient of 0 can remove it.
    for (int col = gpu::lane_index(); col < pass.problem.vocab; col += gpu::kWarpSize) exponentials[col] = 0.0F;
    if (gpu::lane_index() == 0) kept.notes.data[row] = kNaN;
    return;
  }
  if (gpu::lane_index() > 0) return;

  const Slopes unit{.on_target = 1, .on_probability = -pass.results.objective.terms.gradients(1, whole.lse(map)).lse};
  const bool is_banned = whole.lse(map) == -kInfinity;
  float factor = is_banned ? 0 : unit.plain_dz(fast_exp2(whole.normalizer.log2_probability(kept.notes.data[row], map)));
  if (const int col = pass.problem.column_of(target); col >= 0) {
    const float dz = unit.at_target(kept.target_scores[row], whole.normalizer, map);
    factor = copysignf(fmaxf(fabsf(factor), kLeastFactor * fabsf(dz)), factor);
    const BFloat16 entry = factor == 0 ? 0.0F : dz / factor;
    exponentials[col] = entry;
    // The target's term is the row's largest, so the factor takes up its rounding.
    if (fabsf(entry) > kLeastFactor) factor = dz / static_cast<float>(entry);
  }
  kept.notes.data[row] = factor;
}

// A warp owns a row, and a lane moves `kSize` elements at once.
template <int kSize>
__global__ void __launch_bounds__(kThreads) scale_rows(LiveTokens live, const TokenSlopes* rows,
                                                       const float* unit_factors, PackedHidden hidden, float* factors) {
  using Pack = gpu::Pack<BFloat16, kSize>;
  gpu::await_previous_kernel();
  const int row = gpu::warp_index_in_grid();
  if (row >= live.summary->count) return;

  const float factor = softmax::weighed(rows[row].slopes.on_target * live.summary->dz_scale, unit_factors[row]);
  if (gpu::lane_index() == 0) factors[row] = factor;
  if (hidden.data == nullptr) return;
  auto* packs = static_cast<Pack*>(hidden.data) + int64_t{row} * hidden.pitch / kSize;
#pragma unroll 4
  for (int at = gpu::lane_index(); at < hidden.width / kSize; at += gpu::kWarpSize) {
    const Pack pack = packs[at];
    float scaled[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) scaled[i] = softmax::weighed(factor, pack[i]);
    packs[at] = Pack::rounded(scaled);
  }
}

}  // namespace

void guess_offsets(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, const PackedHidden& hidden,
                   int* rows_to_redo) {
  const Problem& problem = pass.problem;
  stream.launch(score_targets, warp_for_each(live.capacity), problem,
                Columns::of(problem, problem.asked.map, 0, problem.vocab), live, hidden.matrix<BFloat16>(),
                weight_matrix<BFloat16>(problem), pass.kept.notes.data, rows_to_redo);
}

void correct_offsets(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, int* rows_to_redo) {
  stream.launch(check_offsets, {ceil_div(live.capacity, kThreads), kThreads}, pass, live, rows_to_redo);
}

void settle_exponentials(const gpu::Stream& stream, const Forward& pass) {
  stream.launch(settle_rows, warp_for_each(pass.problem.tokens), pass);
}

void apply_row_factors(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const TokenSlopes* rows,
                       const PackedHidden& hidden, float* factors) {
  PackedHidden scaled = hidden;
  if (!pass.gradients.weight.is_wanted()) scaled.data = nullptr;
  constexpr int kSize = gpu::kVectorSize<BFloat16>;
  stream.launch(hidden.width % kSize == 0 ? scale_rows<kSize> : scale_rows<1>, warp_for_each(live.capacity), live, rows,
                pass.kept.notes.data, scaled, factors);
}

}  // namespace arcweld::head
