// Scales, and rounding to E4M3. python/arcweld/_dense/quantize.py has the same arithmetic, to the bit.
#pragma once

#include "dense/any_pack.cuh"
#include "dense/quantize.h"

namespace arcweld::dense {

// The larger of `largest` and the magnitude of `value`, or NaN if either is. The results order as their bits do.
ARCWELD_DEVICE float max_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}

// It has a finite reciprocal, so zeros give zeros.
ARCWELD_DEVICE float scale_for(float largest) {
  return max_magnitude(std::numeric_limits<float>::min(), largest * static_cast<float>(1.0 / 448));
}

// Rounds to the nearest, and saturates.
ARCWELD_DEVICE uint32_t to_e4m3(float first, float second, float third, float fourth) {
  uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}

ARCWELD_DEVICE uint2 to_e4m3(const Floats& x, float factor) {
  return {to_e4m3(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor),
          to_e4m3(x[4] * factor, x[5] * factor, x[6] * factor, x[7] * factor)};
}

// Zeros outside the matrix.
template <class T>
ARCWELD_DEVICE AnyPack load_pack(const Matrix<const void>& x, int row, int col) {
  AnyPack pack;
  if (row < x.rows && col < x.cols)
    pack.load(static_cast<const T*>(x.data) + row * x.row_stride + col, sizeof(T) == sizeof(float));
  return pack;
}

ARCWELD_DEVICE void store_pack(const Matrix<std::uint8_t>& out, int row, int col, uint2 bytes) {
  if (row < out.rows && col < out.cols) *reinterpret_cast<uint2*>(out.data + row * out.row_stride + col) = bytes;
}

// For a kernel that follows the one that wrote its input. The end of that is what L2 still holds.
ARCWELD_DEVICE int block_index_from_end() { return gpu::block_count() - 1 - gpu::block_index(); }

}  // namespace arcweld::dense
