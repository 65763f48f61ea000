// The head's launches, for both CUDA back ends. `Kernels` names what differs:
//
//   ScoreLoop          for hidden . weight^T, whose epilogues are heavy
//   ScoreScheduler     its scheduler
//   FewRowsLoop        that product with the same bits, for a forward pass of up to kFewRows tokens
//   GradientLoop       for the two products of dz
#pragma once

#include <algorithm>

#include "gemm/dense_scheduler.cuh"
#include "gemm/epilogues.cuh"
#include "head/make_dz.cuh"
#include "head/reductions.cuh"

namespace arcweld::head {

using gemm::DenseScheduler;
using gemm::Major;
using gemm::Product;

inline constexpr int kFewRows = 64;

template <class T>
Matrix<const T> weight_matrix(const Problem& problem) {
  const Rows& weight = problem.weight;
  return {static_cast<const T*>(weight.data), problem.vocab, problem.width, weight.offset(1), weight.column_stride};
}

// Each row's vocabulary is summed in chains that depend on V alone and are merged in a fixed order, so a token's result
// doesn't depend on the rest of the batch.
template <class Kernels, class Loop, class Scheduler, class T, bool kKeeps>
void summarize(const Forward& pass, Arena& arena, const Site& site) {
  const Problem& problem = pass.problem;
  const Kept kept(problem, pass.kept);
  LiveTokens live(problem, arena);
  const Scheduler tiles(live.extent(), problem.vocab, {problem.width}, ChainSummaries::kMost);
  ChainSummaries chains(pass, tiles.chains_per_row(), arena);
  if (arena.is_measuring()) return;

  Product<T, Major::kDepth, Major::kDepth, gpu::Float16> product{live.hidden<T>(), weight_matrix<T>(problem)};
  if constexpr (kKeeps) {
    product.out = kept.logits;
    live.row_of_token = kept.row_of_token;
    chains.target_scores = kept.target_scores;
  }
  const gpu::Stream stream(site);
  live.pack(stream, pass);
  Loop::launch(
      stream, live.job_claims, product, tiles,
      Summarize<kKeeps>{Columns::of(problem, 0, problem.vocab), problem.first_token, live.rows, chains, kept.maxima});
  finish_forward(stream, pass, live, chains);
}

template <class Kernels, class T>
void run_gpu(const Forward& pass, Arena& arena, const Site& site) {
  using ScoreLoop = Kernels::ScoreLoop;
  using Scheduler = Kernels::ScoreScheduler;
  using FewRowsLoop = Kernels::FewRowsLoop;
  if (pass.exchange.only_merges()) {
    if (!arena.is_measuring()) finish_sharded_forward(gpu::Stream(site), pass);
    return;
  }
  if constexpr (sizeof(T) == 2) {
    if (pass.kept.notes != nullptr) return summarize<Kernels, ScoreLoop, Scheduler, T, true>(pass, arena, site);
  }
  if (pass.problem.tokens > kFewRows) return summarize<Kernels, ScoreLoop, Scheduler, T, false>(pass, arena, site);
  summarize<Kernels, FewRowsLoop, DenseScheduler<FewRowsLoop>, T, false>(pass, arena, site);
}

inline constexpr int kSlabPitchStep = 64;  // So that the rows of dz start on cache lines.

// The widest slab within what `taken_bytes` leave of the memory bound, trimmed so that the weight's gradient fills
// whole waves of workers.
template <class Loop, class T>
int slab_width(const Problem& problem, int64_t taken_bytes) {
  constexpr int64_t kBytesPerToken = (16 << 10) - 96;  // The rest of 16 KiB, and of 160 MiB, is per-token data.
  const int64_t tokens = std::max(problem.tokens, 1);
  const int64_t bias_rows = problem.bias.data != nullptr ? LiveTokens::bias_term_rows(problem.tokens) : 0;
  const int64_t column_bytes = tokens * int64_t{sizeof(T)} + bias_rows * int64_t{sizeof(float)};
  const int64_t widest = (std::max(159 * kMiB, tokens * kBytesPerToken) - taken_bytes) / column_bytes;
  if (widest >= round_up(problem.vocab, kSlabPitchStep)) return problem.vocab;

  const int64_t workers = Loop::workers(problem.device);
  const int64_t tiles_across = std::max(1, ceil_div(problem.width, Loop::kCols));
  const int64_t waves = widest / Loop::kRows * tiles_across / workers;
  const int64_t tiles_down = waves > 0 ? waves * workers / tiles_across : widest / Loop::kRows;
  return static_cast<int>(std::max<int64_t>(tiles_down, 1) * Loop::kRows);
}

// Slabs are cut along the vocabulary. Each finishes its rows of the weight's gradient in one write, and only the
// smaller gradient of the hidden states is summed across slabs, in fp32.
template <class Kernels, class T>
void run_gpu(const Backward& pass, Arena& arena, const Site& site) {
  using ScoreLoop = Kernels::ScoreLoop;
  using Loop = Kernels::GradientLoop;

  const Problem& problem = pass.problem;
  const int tokens = problem.tokens;
  const int width = problem.width;
  LiveTokens live(problem, arena);
  // The hidden states' gradient has few tiles, each as deep as a slab. The parts of the last take from its memory.
  constexpr int64_t kMostSpareBytes = 48 * kMiB;
  const int64_t row_bytes = int64_t{sizeof(float)} * std::max(live.pitch, 1);
  const auto& split = live.hidden_split =
      gemm::DepthSplit::plan<Loop>(problem.device, tokens, width, slab_width<Loop, T>(problem, 0),
                                   pass.grad_hidden != nullptr ? static_cast<int>(kMostSpareBytes / row_bytes) : 0);
  const int slab_cols = slab_width<Loop, T>(problem, (split.stacked_rows - tokens) * row_bytes);
  const int slab_pitch = round_up(slab_cols, kSlabPitchStep);
  const auto slab = Matrix<T>::take(arena, tokens, slab_pitch);
  const auto hidden_totals =
      pass.grad_hidden != nullptr ? Matrix<float>::take(arena, split.stacked_rows, live.pitch) : Matrix<float>{};
  const auto bias_terms = pass.grad_bias != nullptr
                              ? Matrix<float>::take(arena, LiveTokens::bias_term_rows(tokens), slab_pitch)
                              : Matrix<float>{};
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  pass.zero_padding([&](void* memory, size_t bytes) { stream.zero(memory, bytes); });
  if (problem.vocab == 0) stream.zero(hidden_totals.data, sizeof(float) * hidden_totals.rows * hidden_totals.cols);
  if (const Sum& sum = pass.sum; sum.reducer.reduces())
    softmax::find_weight(stream, sum.reducer, sum.partials, sum.result);
  live.pack(stream, pass);
  for (int first = 0; first < problem.vocab; first += slab_cols) {
    const int cols = std::min(slab_cols, problem.vocab - first);
    const Matrix<const T> weight = weight_matrix<T>(problem).row_range(first, cols);
    const Matrix<T> dz = slab.col_range(0, cols);
    const Columns columns = Columns::of(problem, first, cols);

    if (pass.kept.notes != nullptr) {
      restore_dz(stream, pass, live, {columns, slab.data, slab_pitch, bias_terms});
    } else {
      ScoreLoop::launch(stream, live.job_claims, Product<T, Major::kDepth, Major::kDepth>{live.hidden<T>(), weight, dz},
                        typename Kernels::ScoreScheduler(live.extent(), cols, {width}),
                        MakeDz{columns, pass.is_plain(), live.rows, live.summary, bias_terms});
    }
    if (pass.grad_hidden != nullptr) {
      Loop::launch(stream, live.job_claims, Product<T, Major::kDepth, Major::kOuter>{dz, weight},
                   gemm::SplitScheduler<Loop>{split, live.extent(), &live.summary->cut, width, cols},
                   gemm::Accumulate{.totals = hidden_totals, .overwrite = first == 0});
    }
    if (pass.grad_weight != nullptr) {
      const Matrix<T> gradient{static_cast<T*>(pass.grad_weight) + int64_t{first} * width, cols, width, width};
      Loop::launch(stream, live.job_claims, Product<T, Major::kOuter, Major::kOuter>{dz, live.hidden<T>(), gradient},
                   DenseScheduler<Loop>({cols}, width, live.extent()),
                   gemm::ScaleAndStore{&live.summary->gradient_factor});
    }
    if (pass.grad_bias != nullptr) sum_bias_gradient(stream, pass, live, bias_terms.col_range(0, cols), first);
  }
  if (pass.grad_hidden != nullptr) live.unpack_hidden_gradient(stream, pass, hidden_totals);
}

}  // namespace arcweld::head
