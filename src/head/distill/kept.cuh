// The logits that forward keeps on a GPU, so that backward needs no product to get dz. Each side's are in bits below
// its tile's maximum.
#pragma once

#include <bit>

#include "head/distill/pass.h"
#include "head/gradient_products.cuh"

namespace arcweld::head::distill {

// One column's, in a `Summary`'s order. Unless they are packed, they are kept like this.
struct LogPair {
  float first;
  float second;

  [[nodiscard]] ARCWELD_DEVICE LogPair unpack() const { return *this; }
};

// The higher of the two and their difference, in fp16. So a likely token is nearly exact on
// either side, and a student near its teacher keeps the digits of the difference.
//
// `kAnyRange` is for reverse KL, whose gradient has the difference itself. One that fp16 can't hold is in bf16, and the
// first half's sign says so.
template <bool kAnyRange>
class PackedPair {
 public:
  PackedPair() = default;
  ARCWELD_DEVICE explicit PackedPair(LogPair logs) {
    const float gap = logs.first - logs.second;
    word_ = gpu::pack_pair<gpu::Float16>(fabsf(fmaxf(logs.first, logs.second)), gap);
    if (kAnyRange && fabsf(gap) > kLargestHalf) {
      word_ = (word_ & kLowHalf) | kIsWide | gpu::pack_pair<gpu::BFloat16>(0, gap);
    }
  }

  // Where both are banned the gap is NaN, which `fminf` and `fmaxf` drop.
  [[nodiscard]] ARCWELD_DEVICE LogPair unpack() const {
    const auto halves = std::bit_cast<__half2_raw>(word_);
    const float depth = fabsf(__low2float(halves));
    const float gap = kAnyRange && (word_ & kIsWide) != 0 ? __uint_as_float(word_ & ~kLowHalf) : __high2float(halves);
    return {fminf(gap, 0) - depth, -fmaxf(gap, 0) - depth};
  }

 private:
  static constexpr float kLargestHalf = 65504;
  static constexpr uint32_t kLowHalf = 0xFFFF;
  static constexpr uint32_t kIsWide = 0x8000;

  uint32_t word_;
};

// All but `row_of_token` are by forward's packed rows.
struct Kept {
  static constexpr int kGroup = KeptBuffers::kGroup;  // Columns for each pair of maxima. It divides a tile's width.

  Kept(const Problem& problem, const KeptBuffers& buffers)
      : is_packed(problem.packs_logits),
        pairs(buffers.logits),
        maxima{reinterpret_cast<float2*>(buffers.notes), problem.student.tokens, buffers.groups, buffers.groups},
        row_of_token(buffers.exist() ? reinterpret_cast<int*>(maxima.at(maxima.rows)) : nullptr) {}

  [[nodiscard]] ARCWELD_INLINE bool exists() const { return row_of_token != nullptr; }

  // `kCount` adjacent columns, for one access.
  template <class Pair, int kCount>
  [[nodiscard]] ARCWELD_DEVICE gpu::Vector<Pair, kCount>* at(int row, int col) const {
    Pair* first = static_cast<Pair*>(pairs) + int64_t{row} * maxima.cols * kGroup + col;
    return reinterpret_cast<gpu::Vector<Pair, kCount>*>(first);
  }

  bool is_packed;
  void* pairs;
  Matrix<float2> maxima;
  int* row_of_token;
};

// From a pair below a tile's maxima, with the student first, to its column.
class Unshift {
 public:
  ARCWELD_DEVICE Unshift(const Objective& objective, const Row& row, float2 maxima)
      : top_(objective.column(row, maxima.x, maxima.y)), score_step_(fast_reciprocal(objective.student.log2_factor)) {}

  ARCWELD_DEVICE Column operator()(LogPair logs) const {
    return {logs.first + top_.log2_p, logs.second + top_.log2_q, fmaf(logs.first, score_step_, top_.score)};
  }

 private:
  Column top_;
  float score_step_;
};

// Writes what the products with `Mix` would, for chains of `chain_cols`.
void mix_kept(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, int chain_cols,
              const Matrix<MixtureSums>& chains);

// Writes what the products with `MakeDz` would.
void restore_dz(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Slopes* slopes,
                const Slab& slab);

}  // namespace arcweld::head::distill
