// The first step of each of the head's epilogues: from a tile of hidden . weight^T to scores.
#pragma once

#include "cuda/floats.cuh"
#include "gemm/epilogues/epilogue.cuh"
#include "head/operands.h"
#include "softmax/math.h"

namespace arcweld::head {

using gemm::Tile;

// A value for each of a tile's columns. A lane loads one of every 32, and passes it round.
template <class Accumulator>
class ColumnValues {
 public:
  template <class Load>
  ARCWELD_DEVICE ColumnValues(const Tile& tile, const Load& load) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded_[i] = load(tile.col + i * gpu::kWarpSize + gpu::lane_index());
  }

  // That of the thread's c-th column. For whole warps.
  ARCWELD_DEVICE float operator[](int c) const {
    return __shfl_sync(gpu::kAllLanes, loaded_[Accumulator::col_step(c) / gpu::kWarpSize],
                       Accumulator::col(c) % gpu::kWarpSize);
  }

 private:
  static constexpr int kCount = Accumulator::kCols / gpu::kWarpSize;

  float loaded_[kCount];
};

// The part of the vocabulary that a product covers, and how its sums become scores.
struct Columns {
  int first;
  int count;
  const void* bias;  // Of the whole weight. May be null.
  DType bias_dtype;
  int64_t bias_stride;
  softmax::ScoreMap map;

  static Columns of(const Operands& head, const softmax::ScoreMap& map, int first, int count) {
    return {first, count, head.bias.data, head.bias.dtype, head.bias.strides[0], map};
  }

  // Columns past the end are banned like any other token.
  [[nodiscard]] ARCWELD_DEVICE float bias_at(int col) const {
    float value = col < count ? 0 : -kInfinity;
    if (col < count && bias != nullptr) value = gpu::load_float(bias, bias_dtype, (first + col) * bias_stride);
    return value;
  }

  template <class Accumulator>
  ARCWELD_DEVICE void make_scores(const Tile& tile, Accumulator& acc) const {
    if (bias != nullptr || tile.col + Accumulator::kCols > count) add_bias(tile, acc);
    if (map.is_capped()) acc.transform([&](float raw, int /*r*/, int /*c*/) { return map.cap(raw); });
  }

 private:
  template <class Accumulator>
  ARCWELD_DEVICE void add_bias(const Tile& tile, Accumulator& acc) const {
    const ColumnValues<Accumulator> biases(tile, [&](int col) { return bias_at(col); });
#pragma unroll
    for (int c = 0; c < Accumulator::kOwnCols; ++c) {
      const float value = biases[c];
#pragma unroll
      for (int r = 0; r < Accumulator::kOwnRows; ++r) acc.at(r, c) += value;
    }
  }
};

}  // namespace arcweld::head
