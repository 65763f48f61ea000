// Packs the tokens that need any work into consecutive rows, so that the products skip the rest and never see their
// hidden states. Only the device learns how many there are.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/split_scheduler.cuh"
#include "head/head.h"

namespace arcweld::head {

struct LiveSummary {
  int count;
  gemm::DepthCut cut;  // `hidden_split`'s, for that many rows.
  // dz is stored times a power of two that brings its bound near the top of fp16's range.
  // Without it, the gradient of a mean over a large batch would underflow.
  float dz_scale;
  float gradient_factor;  // Its reciprocal.
};

struct LiveTokens {
  static constexpr int kSkipped = -1;  // In place of a row.

  // Rows of zeros follow the live ones up to a multiple of this, because sums over the tokens take them in such groups.
  static constexpr int kRowGranule = 128;
  static_assert(kRowGranule % gemm::kDepthGranule == 0);

  // The bias's gradient is summed in two steps. The first leaves a row of terms for every so many rows of dz.
  static constexpr int kRowsPerBiasTerm = 32;
  ARCWELD_INLINE static int bias_term_rows(int live_rows) {
    return round_up(live_rows, kRowGranule) / kRowsPerBiasTerm;
  }

  LiveTokens(const Problem& problem, Arena& arena);

  // Packs the tokens that are neither ignored nor bad.
  void pack(const gpu::Stream& stream, const Forward& pass) const;
  // Packs those of them that a gradient reaches.
  void pack(const gpu::Stream& stream, const Backward& pass) const;

  // grad_hidden[token] = gradient_factor * the sum of its row in each part of `totals`, or 0.
  void unpack_hidden_gradient(const gpu::Stream& stream, const Backward& pass, const Matrix<float>& totals) const;

  [[nodiscard]] gemm::Extent extent() const { return {capacity, summary == nullptr ? nullptr : &summary->count}; }

  template <class T>
  [[nodiscard]] Matrix<const T> hidden() const {
    return {static_cast<const T*>(packed_hidden), capacity, width, pitch};
  }

  int capacity;
  int width;
  int pitch;  // The width, padded so that rows start on 16 bytes.
  LiveSummary* summary;
  unsigned* job_claims;  // For the products. `pack` zeroes it, which saves a launch.
  int* row_of_token;
  int* token_of_row;
  TokenSlopes* rows;  // Forward sets only the target and the factor.
  void* packed_hidden;
  gemm::DepthSplit hidden_split{};  // Of the product for the hidden states' gradient.
};

}  // namespace arcweld::head
