// Packs the tokens that need any work into consecutive rows, so that the products skip the rest and never see their
// hidden states. Only the device learns how many there are.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/product.cuh"
#include "head/linear_logp.h"

namespace arcweld::head {

// What an epilogue needs to know of a packed row. Forward sets only the target.
struct alignas(16) LiveToken {
  int target = -1;
  float upstream = 0;
  Normalizer normalizer{0, kInfinity};  // By default every probability is 0.
};

struct LiveSummary {
  int count;
  // dz is stored times a power of two that brings the largest upstream gradient near the top of fp16's range.
  // Without it, the gradient of a mean over a large batch would underflow.
  float dz_scale;
  float gradient_factor;  // What a sum of stored dz is multiplied by to give a gradient.
};

struct LiveTokens {
  // In place of a row.
  static constexpr int kSkipped = -1;
  static constexpr int kBadTarget = -2;

  // Rows of zeros follow the live ones up to a multiple of this, because sums over the tokens take them in such groups.
  static constexpr int kRowGranule = 128;
  static_assert(kRowGranule % gemm::kDepthGranule == 0);

  LiveTokens(const Problem& problem, Arena& arena);

  // Packs the tokens whose target is in range.
  void pack(const gpu::Stream& stream, const Forward& pass) const;
  // Packs those of them whose upstream gradient isn't 0.
  void pack(const gpu::Stream& stream, const Backward& pass) const;

  // grad_hidden[token] = gradient_factor * totals[its row], or 0.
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
  LiveToken* rows;
  void* packed_hidden;
};

}  // namespace arcweld::head
