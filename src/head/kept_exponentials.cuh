// Logits that are kept as their own gradient, so that both of backward's products read them as they lie.
//
// But for the target's, a row's dz is its probabilities times one number. So forward stores exponentials in bf16, all
// against one offset for each row, before it knows their sum. The rest is the row's factor, which backward puts into
// the hidden states for the weight's gradient, and applies to the sums for theirs.
//
// The offset is about the target's score, which bf16's range lets be far from the maximum. If it proves too far in any
// row, the product runs again. The notes hold each row's offset, and in the end its factor.
#pragma once

#include "head/columns.cuh"
#include "head/head.h"
#include "head/live_tokens.cuh"
#include "head/own_row.cuh"

namespace arcweld::head {

struct KeepExponentials {
  static constexpr auto kOutput = gemm::Output::kTile;
  using Stored = gpu::BFloat16;

  const float* offsets;
  bool is_capped;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& /*tile*/, Accumulator& logs, const OwnRow& own) const {
    // The padding that follows the live rows becomes 0.
    const float own_shift = own.index >= 0 ? own.map.log2_below(own.max, offsets[own.index]) : -kInfinity;
    if (is_capped) {
      exponentiate<true>(logs, own, own_shift);
    } else {
      exponentiate<false>(logs, own, own_shift);
    }
  }

 private:
  template <bool kCapped, class Accumulator>
  ARCWELD_DEVICE static void exponentiate(Accumulator& logs, const OwnRow& own, float own_shift) {
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const float shift = from_owner(own_shift, r);
      const float max = kCapped ? from_owner(own.max, r) : 0;
      const float score_step = kCapped ? fast_reciprocal(from_owner(own.map.log2_factor, r)) : 0;
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) {
        float& value = logs.at(r, c);
        const float derivative = kCapped ? ScoreMap::cap_derivative(fmaf(value, score_step, max)) : 1;
        value = fast_exp2(value + shift) * derivative;
      }
    }
  }
};

// Before the product. It also zeroes `*rows_to_redo`.
void guess_offsets(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, const PackedHidden& hidden,
                   int* rows_to_redo);

// Once this rank's maxima are known. If it changes any offset, `*rows_to_redo` becomes the number of live rows.
void correct_offsets(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, int* rows_to_redo);

// Once the whole softmax is known: writes each target's entry, and each row's factor for an `on_target` of 1.
void settle_exponentials(const gpu::Stream& stream, const Forward& pass);

// In backward: gives each row's whole factor, times `dz_scale`, and multiplies `hidden` by it if the weight needs that.
void apply_row_factors(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const TokenSlopes* rows,
                       const PackedHidden& hidden, float* factors);

}  // namespace arcweld::head
