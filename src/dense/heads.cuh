// The norm and the rotation of heads, for a warp whose lanes have adjacent packs of whole heads of one token.
#pragma once

#include "cuda/reduce.cuh"
#include "dense/any_pack.cuh"
#include "dense/problems.h"
#include "layer/rotary_math.h"

namespace arcweld::dense {

// A lane's first column in its head. A tile starts a head, whose width is a power of two.
ARCWELD_DEVICE int col_in_head(const Transform& transform) {
  return gpu::lane_index() * gemm::kPackSize & (transform.rotation.width - 1);
}

// The mean of `first * second` over the lane's head.
ARCWELD_DEVICE float head_mean(const Transform& transform, const Floats& first, const Floats& second) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < gemm::kPackSize; ++i) sum = fmaf(first[i], second[i], sum);
  gpu::butterfly_outwards(transform.rotation.width / gemm::kPackSize, [&](gpu::Peer peer) { sum += peer(sum); });
  return __fdividef(sum, static_cast<float>(transform.rotation.width));
}

// Scales `x` to an RMS of 1, and returns the factor.
ARCWELD_DEVICE float normalize(const Transform& transform, const Norm& norm, Floats& x) {
  const float factor = rsqrtf(head_mean(transform, x, x) + norm.eps);
#pragma unroll
  for (float& each : x) each *= factor;
  return factor;
}

ARCWELD_DEVICE void apply_weight(const Transform& transform, const Norm& norm, Floats& x) {
  if (norm.weight == nullptr) return;
  const bool is_float32 = norm.dtype == DType::kFloat32;
  AnyPack pack;
  pack.load(static_cast<const std::byte*>(norm.weight) + (col_in_head(transform) << (is_float32 ? 2 : 1)), is_float32);
  Floats weight;
  pack.widen(norm.dtype, weight);
#pragma unroll
  for (int i = 0; i < gemm::kPackSize; ++i) x[i] *= weight[i] + (norm.zero_centered ? 1.0F : 0.0F);
}

// A lane's share of one token's angles. With interleaved pairs, two lanes load the same pack and use half of it each.
class Angles {
 public:
  ARCWELD_DEVICE void load(const Transform& transform, int token) {
    const rope::Problem& rotation = transform.rotation;
    const int batch = token / rotation.length;
    const int64_t position = rotation.position(batch, token - batch * rotation.length);
    const int col = col_in_head(transform);
    is_bad_ = !rotation.has_row(position);
    if (is_bad_ || col >= 2 * rotation.pairs) return;
    const int pair = rotation.is_interleaved ? col / (2 * gemm::kPackSize) * gemm::kPackSize
                                             : col - (col < rotation.pairs ? 0 : rotation.pairs);
    const bool is_float32 = rotation.cos.dtype == DType::kFloat32;
    cos_.load(rotation.cos.address(batch, position, 0, pair), is_float32);
    sin_.load(rotation.sin.address(batch, position, 0, pair), is_float32);
  }

  // Backward turns the other way. A token without a row of the tables becomes NaN, and its gradient 0.
  template <bool kIsBackward>
  ARCWELD_DEVICE void rotate(const Transform& transform, Floats& x) const {
    const rope::Problem& rotation = transform.rotation;
    const int col = col_in_head(transform);
    const bool turns = col < 2 * rotation.pairs;
    Floats cos;
    Floats sin;
    cos_.widen(rotation.cos.dtype, cos);
    sin_.widen(rotation.cos.dtype, sin);
    if (rotation.is_interleaved) {
      constexpr int kPairs = gemm::kPackSize / 2;
      const bool is_later = col / gemm::kPackSize % 2 == 1;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float own_sin = is_later ? sin[kPairs + i] : sin[i];
        const auto [first, second] = rope::rotate({x[2 * i], x[2 * i + 1]}, is_later ? cos[kPairs + i] : cos[i],
                                                  kIsBackward ? -own_sin : own_sin);
        x[2 * i] = turns ? first : x[2 * i];
        x[2 * i + 1] = turns ? second : x[2 * i + 1];
      }
    } else {
      // The second of a pair turns as a first would the other way.
      const bool is_first = col < rotation.pairs;
      const int partner = gpu::lane_index() + (is_first ? 1 : -1) * (rotation.pairs / gemm::kPackSize);
      const float sign = is_first == kIsBackward ? -1 : 1;
#pragma unroll
      for (int i = 0; i < gemm::kPackSize; ++i) {
        const float other = __shfl_sync(gpu::kAllLanes, x[i], partner);
        x[i] = turns ? rope::rotate({x[i], other}, cos[i], sign * sin[i]).first : x[i];
      }
    }
    if (!is_bad_) return;
#pragma unroll
    for (float& each : x) each = kIsBackward ? 0 : kNaN;
  }

 private:
  AnyPack cos_;
  AnyPack sin_;
  bool is_bad_ = false;
};

}  // namespace arcweld::dense
