// Epilogues that any op may use.
#pragma once

#include "gemm/epilogues/epilogue.cuh"

namespace arcweld::gemm {

struct Store {
  static constexpr auto kOutput = Output::kTile;
  using Carry = NoCarry;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& /*tile*/, Accumulator& /*acc*/, Carry& /*carry*/) const {}
};

// out = factor * acc, with the factor in device memory.
struct ScaleAndStore {
  static constexpr auto kOutput = Output::kTile;
  using Carry = NoCarry;

  const float* factor;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& /*tile*/, Accumulator& acc, Carry& /*carry*/) const {
    acc.transform([scale = *factor](float sum, int /*r*/, int /*c*/) { return sum * scale; });
  }
};

// The group's rows of totals += factor * acc, in fp32.
//
// The adds are atomic only so that no thread waits for a load. One launch adds once to each element, so the bits are
// always the same.
struct AddToTotals {
  static constexpr auto kOutput = Output::kNone;
  using Carry = NoCarry;

  Matrix<float> totals;
  bool overwrite;
  const float* factor = nullptr;  // In device memory. Null for 1.

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& acc, Carry& /*carry*/) const {
    if (tile.k_size == 0 && !overwrite) return;
    const bool has_pairs = totals.col_stride == 1 && (totals.cols | totals.row_stride) % 2 == 0 &&
                           reinterpret_cast<std::uintptr_t>(totals.data) % sizeof(float2) == 0;
    if (!has_pairs) {
      for_each_pair(tile, acc, [&](float* total, float2 pair, int left) {
        put(total, pair.x);
        if (left > 1) put(total + totals.col_stride, pair.y);
      });
    } else if (overwrite) {
      for_each_pair(tile, acc,
                    [](float* total, float2 pair, int /*left*/) { *reinterpret_cast<float2*>(total) = pair; });
    } else {
      for_each_pair(tile, acc,
                    [](float* total, float2 pair, int /*left*/) { add(reinterpret_cast<float2*>(total), pair); });
    }
  }

 private:
  ARCWELD_DEVICE void put(float* total, float sum) const {
    if (overwrite) {
      *total = sum;
    } else {
      atomicAdd(total, sum);
    }
  }

  ARCWELD_DEVICE static void add(float2* total, float2 pair) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(total), "f"(pair.x), "f"(pair.y) : "memory");
#else
    atomicAdd(&total->x, pair.x);
    atomicAdd(&total->y, pair.y);
#endif
  }

  // Calls `write(total, pair, left)`, where `left` columns remain from that total on.
  template <class Accumulator, class Write>
  ARCWELD_DEVICE void for_each_pair(const Tile& tile, Accumulator& acc, const Write& write) const {
    const int first_col = tile.col + Accumulator::first_col();
    const float scale = factor == nullptr ? 1 : *factor;
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const int row = tile.row + Accumulator::row(r);
      if (row >= tile.row_end) continue;
      float* first = totals.at(tile.group.begin + row, first_col);
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; c += 2) {
        const int left = totals.cols - first_col - Accumulator::col_step(c);
        if (left > 0)
          write(first + Accumulator::col_step(c) * totals.col_stride, {acc.at(r, c) * scale, acc.at(r, c + 1) * scale},
                left);
      }
    }
  }
};

}  // namespace arcweld::gemm
