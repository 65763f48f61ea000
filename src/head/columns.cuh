// The first step of each of the head's epilogues: from a tile of hidden . weight^T to scores.
#pragma once

#include "cuda/floats.cuh"
#include "gemm/product.cuh"
#include "head/head.h"

namespace arcweld::head {

using gemm::Tile;

// The part of the vocabulary that a product covers, and how its sums become scores.
struct Columns {
  int first;
  int count;
  const void* bias;  // Of the whole weight. May be null.
  DType bias_dtype;
  int64_t bias_stride;
  ScoreMap map;

  static Columns of(const Problem& problem, int first, int count) {
    return {first, count, problem.bias.data, problem.bias.dtype, problem.bias.strides[0], problem.asked.map};
  }

  // Columns past the end are banned like any other token.
  [[nodiscard]] ARCWELD_DEVICE float bias_at(int col) const {
    float value = col < count ? 0 : -kInfinity;
    if (col < count && bias != nullptr) value = gpu::load_float(bias, bias_dtype, (first + col) * bias_stride);
    return value;
  }

  template <class Fragment>
  ARCWELD_DEVICE void make_scores(const Tile& tile, Fragment& sums) const {
    if (bias != nullptr || tile.col + Fragment::kCols > count) add_bias(tile, sums);
    if (map.is_capped()) sums.transform([&](float raw, int /*r*/, int /*c*/) { return map.cap(raw); });
  }

 private:
  // Each lane loads one of every 32 biases and passes it round.
  template <class Fragment>
  ARCWELD_DEVICE void add_bias(const Tile& tile, Fragment& sums) const {
    float loaded[Fragment::kCols / gpu::kWarpSize];
#pragma unroll
    for (int i = 0; i < Fragment::kCols / gpu::kWarpSize; ++i) {
      loaded[i] = bias_at(tile.col + i * gpu::kWarpSize + gpu::lane_index());
    }
#pragma unroll
    for (int c = 0; c < Fragment::kOwnCols; ++c) {
      const float value = __shfl_sync(gpu::kAllLanes, loaded[Fragment::col_step(c) / gpu::kWarpSize],
                                      Fragment::col(c) % gpu::kWarpSize);
#pragma unroll
      for (int r = 0; r < Fragment::kOwnRows; ++r) sums.at(r, c) += value;
    }
  }
};

}  // namespace arcweld::head
