// The norm and the rotation of heads, for a warp whose lanes have adjacent packs of whole heads of one token.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/with_element.cuh"
#include "dense/any_pack.cuh"
#include "dense/problems.h"
#include "layer/rotary_math.h"

namespace arcweld::dense {

// A lane's first column in its head. A tile starts a head, whose width is a power of two.
ARCWELD_DEVICE int col_in_head(const Transform& transform) {
  return gpu::lane_index() * gemm::kPackSize & (transform.rotation.width - 1);
}

// The RMS norm of the queries, or of the keys. A lane holds its columns' weights.
class HeadNorm {
 public:
  ARCWELD_DEVICE HeadNorm(const Transform& transform, int part) : transform_(&transform) {
    const Norm& norm = transform.norms[part];
    eps_ = norm.is_on ? norm.eps : -1;
#pragma unroll
    for (float& each : weight_) each = 1;
    if (norm.weight == nullptr) return;
    gpu::with_element(norm.dtype, [&]<class T>(T) {
      AnyPack pack;
      pack.load(static_cast<const T*>(norm.weight) + col_in_head(transform), sizeof(T) == sizeof(float));
      pack.widen<T>(weight_);
    });
#pragma unroll
    for (float& each : weight_) each += norm.zero_centered ? 1.0F : 0.0F;
  }

  [[nodiscard]] ARCWELD_DEVICE bool is_on() const { return eps_ >= 0; }

  // Over the lane's head.
  [[nodiscard]] ARCWELD_DEVICE float mean_product(const Floats& first, const Floats& second) const {
    constexpr int kLeastLanes = 64 / gemm::kPackSize;
    const int lanes = transform_->rotation.width / gemm::kPackSize;
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < gemm::kPackSize; ++i) sums[i % 2] = fmaf(first[i], second[i], sums[i % 2]);
    float sum = sums[0] + sums[1];
    gpu::butterfly_inwards([&](gpu::Peer peer) {
      const float other = peer(sum);
      if (peer.distance < kLeastLanes || peer.distance < lanes) sum += other;
    });
    return sum * transform_->inverse_head_dim;
  }

  // Scales `x` to an RMS of 1, and returns the factor.
  ARCWELD_DEVICE float normalize(Floats& x) const {
    const float factor = rsqrtf(mean_product(x, x) + eps_);
#pragma unroll
    for (float& each : x) each *= factor;
    return factor;
  }

  ARCWELD_DEVICE void apply_weight(Floats& x) const {
#pragma unroll
    for (int i = 0; i < gemm::kPackSize; ++i) x[i] *= weight_[i];
  }

 private:
  const Transform* transform_;
  Floats weight_;
  float eps_;
};

// The rotation of up to 16 tokens from `first_token` on. Lanes t and t + 16 know where the angles lie of the one
// whose index is t modulo 16.
class Rotation {
 public:
  // A lane's share of one token's. With interleaved pairs, two lanes load the same pack and use half of it each.
  struct Angles {
    AnyPack cos;
    AnyPack sin;
    bool is_bad = false;
  };

  ARCWELD_DEVICE Rotation(const Transform& transform, int first_token) : problem_(&transform.rotation) {
    const rope::Problem& problem = *problem_;
    const int ahead = (gpu::lane_index() - first_token) & (gemm::kWarpRows - 1);
    const int token = min(first_token + ahead, problem.tokens - 1);
    const int batch = token / problem.length;
    const int64_t position = problem.position(batch, token - batch * problem.length);
    row_offset_ = problem.has_row(position) ? problem.cos.offset(batch, position) * problem.cos.element_bytes : kNoRow;

    const int col = col_in_head(transform);
    const bool is_first = col < problem.pairs;
    const int pair =
        problem.is_interleaved ? col / (2 * gemm::kPackSize) * gemm::kPackSize : col - (is_first ? 0 : problem.pairs);
    pair_offset_ = col < 2 * problem.pairs ? pair * problem.cos.element_bytes : -1;
    partner_ = gpu::lane_index() + (is_first ? 1 : -1) * (problem.pairs / gemm::kPackSize);
  }

  [[nodiscard]] ARCWELD_DEVICE Angles load(int token) const {
    const int64_t offset = __shfl_sync(gpu::kAllLanes, row_offset_, token);
    Angles angles{.is_bad = offset < 0};
    if (!angles.is_bad && turns()) {
      const bool is_float32 = problem_->cos.dtype == DType::kFloat32;
      angles.cos.load(static_cast<const std::byte*>(problem_->cos.data) + offset + pair_offset_, is_float32);
      angles.sin.load(static_cast<const std::byte*>(problem_->sin.data) + offset + pair_offset_, is_float32);
    }
    return angles;
  }

  // Backward turns the other way. A token without a row of the tables becomes NaN, and its gradient 0.
  template <bool kIsBackward>
  ARCWELD_DEVICE void turn(const Angles& angles, Floats& x) const {
    gpu::with_element(problem_->cos.dtype, [&]<class T>(T) {
      Floats cos;
      Floats sin;
      angles.cos.widen<T>(cos);
      angles.sin.widen<T>(sin);
      if (problem_->is_interleaved) return turn_neighbours(cos, sin, kIsBackward ? -1 : 1, x);
      // The second of a pair turns as a first would the other way.
      turn_halves(cos, sin, (partner_ > gpu::lane_index()) == kIsBackward ? -1 : 1, x);
    });
    if (!angles.is_bad) return;
#pragma unroll
    for (float& each : x) each = kIsBackward ? 0 : kNaN;
  }

 private:
  static constexpr int64_t kNoRow = -1;

  [[nodiscard]] ARCWELD_DEVICE bool turns() const { return pair_offset_ >= 0; }

  ARCWELD_DEVICE void turn_neighbours(const Floats& cos, const Floats& sin, float sign, Floats& x) const {
    constexpr int kPairs = gemm::kPackSize / 2;
    if (!turns()) return;
    const bool is_later = gpu::lane_index() % 2 == 1;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int even = 2 * i;
      const auto [first, second] = rope::rotate({x[even], x[even + 1]}, is_later ? cos[kPairs + i] : cos[i],
                                                sign * (is_later ? sin[kPairs + i] : sin[i]));
      x[even] = first;
      x[even + 1] = second;
    }
  }

  ARCWELD_DEVICE void turn_halves(const Floats& cos, const Floats& sin, float sign, Floats& x) const {
#pragma unroll
    for (int i = 0; i < gemm::kPackSize; ++i) {
      const float other = __shfl_sync(gpu::kAllLanes, x[i], partner_);
      if (turns()) x[i] = rope::rotate({x[i], other}, cos[i], sign * sin[i]).first;
    }
  }

  const rope::Problem* problem_;
  int64_t row_offset_;  // In bytes, in either table.
  int pair_offset_;     // Likewise, within a row. Negative for columns that pass through.
  int partner_;
};

}  // namespace arcweld::dense
