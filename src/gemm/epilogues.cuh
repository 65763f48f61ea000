// Epilogues that any op may use.
#pragma once

#include "gemm/product.cuh"

namespace arcweld::gemm {

struct Store {
  static constexpr bool kStoresTile = true;
  using Carry = NoCarry;

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& /*tile*/, Fragment& /*sums*/, Carry& /*carry*/) const {}
};

// out = factor * sums, with the factor in device memory.
struct ScaleAndStore {
  static constexpr bool kStoresTile = true;
  using Carry = NoCarry;

  const float* factor;

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& /*tile*/, Fragment& sums, Carry& /*carry*/) const {
    sums.transform([scale = *factor](float sum, int /*r*/, int /*c*/) { return sum * scale; });
  }
};

// The group's rows of totals += sums, in fp32. `totals` has an even width and stride.
//
// The adds are atomic only so that no thread waits for a load. One launch adds once to each element, so the bits are
// always the same.
struct Accumulate {
  static constexpr bool kStoresTile = false;
  using Carry = NoCarry;

  Matrix<float> totals;
  bool overwrite;

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const Tile& tile, Fragment& sums, Carry& /*carry*/) const {
    if (overwrite) {
      for_each_pair(tile, sums, [](float2* total, float2 pair) { *total = pair; });
    } else {
      for_each_pair(tile, sums, [](float2* total, float2 pair) { add(total, pair); });
    }
  }

 private:
  ARCWELD_DEVICE static void add(float2* total, float2 pair) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(total), "f"(pair.x), "f"(pair.y) : "memory");
#else
    atomicAdd(&total->x, pair.x);
    atomicAdd(&total->y, pair.y);
#endif
  }

  template <class Fragment, class Write>
  ARCWELD_DEVICE void for_each_pair(const Tile& tile, Fragment& sums, const Write& write) const {
    const int first_col = tile.col + Fragment::first_col();
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      const int row = tile.row + Fragment::row(r);
      if (row >= tile.row_end) continue;
      float* first = totals.data + (tile.group.begin + row) * totals.row_stride + first_col;
#pragma unroll
      for (int c = 0; c < Fragment::kOwnCols; c += 2) {
        if (Fragment::col_step(c) >= totals.cols - first_col) continue;
        write(reinterpret_cast<float2*>(first + Fragment::col_step(c)), {sums.at(r, c), sums.at(r, c + 1)});
      }
    }
  }
};

}  // namespace arcweld::gemm
