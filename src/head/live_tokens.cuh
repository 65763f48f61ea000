// Packs the tokens that need any work into consecutive rows, so that the products skip the rest and never see their
// hidden states. Only the device learns how many there are.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/schedulers/split_k_scheduler.cuh"
#include "head/operands.h"

namespace arcweld::head {

struct LiveSummary {
  int count;
  gemm::SplitKCut cut;  // `hidden_split`'s, for that many rows.
  // dz is stored times a number that brings its bound near the top of fp16's range.
  // Without it, the gradient of a mean over a large batch would underflow.
  float dz_scale;
  float gradient_factor;  // Its reciprocal.
};

struct LiveTokens {
  static constexpr int kSkipped = -1;  // In place of a row.

  // Rows of zeros follow the live ones up to a multiple of this, because sums over the tokens take them in such groups.
  static constexpr int kRowGranule = 128;
  static_assert(kRowGranule % gemm::kGranuleK == 0);

  // The bias's gradient is summed in two steps. The first leaves a row of terms for every so many rows of dz.
  static constexpr int kRowsPerBiasTerm = 32;
  ARCWELD_INLINE static int bias_term_rows(int live_rows) {
    return round_up(live_rows, kRowGranule) / kRowsPerBiasTerm;
  }

  // number_tokens.cuh fills it.
  LiveTokens(int tokens, Arena& arena);

  [[nodiscard]] gemm::Extent extent() const { return {capacity, summary == nullptr ? nullptr : &summary->count}; }

  int capacity;
  LiveSummary* summary;
  unsigned* job_claims;  // For the products. Numbering zeroes it, which saves a launch.
  int* row_of_token;
  int* token_of_row;
  gemm::SplitK hidden_split{};  // Of the product for the hidden states' gradient.
};

// The live tokens' hidden states, in their rows.
struct PackedHidden {
  // So that rows start on 16 bytes.
  static int pitch_for(int width) { return round_up(width, 8); }

  PackedHidden(const Operands& head, Arena& arena);

  void pack(const gpu::Stream& stream, const Rows& hidden, const LiveTokens& live) const;

  template <class T>
  [[nodiscard]] Matrix<const T> matrix() const {
    return {static_cast<const T*>(data), capacity, width, pitch};
  }

  int capacity;
  int width;
  int pitch;
  void* data;
};

template <class T>
Matrix<const T> weight_matrix(const Operands& head) {
  const Rows& weight = head.weight;
  return {static_cast<const T*>(weight.data), head.vocab, head.width, weight.offset(1), weight.column_stride};
}

}  // namespace arcweld::head
