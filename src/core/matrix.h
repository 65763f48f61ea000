#pragma once

#include <concepts>

#include "core/arena.h"

namespace arcweld {

// A strided matrix, as it is stored.
template <class T>
struct Matrix {
  T* data = nullptr;
  int rows = 0;
  int cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  static Matrix take(Arena& arena, int rows, int cols) {
    return {arena.take<T>(int64_t{rows} * cols), rows, cols, cols};
  }

  [[nodiscard]] ARCWELD_INLINE T* at(int row, int col = 0) const { return data + row * row_stride + col * col_stride; }

  [[nodiscard]] ARCWELD_INLINE Matrix row_range(int first, int count) const {
    return {at(first), count, cols, row_stride, col_stride};
  }
  [[nodiscard]] Matrix col_range(int first, int count) const {
    return {at(0, first), rows, count, row_stride, col_stride};
  }
  [[nodiscard]] Matrix transposed() const { return {data, cols, rows, col_stride, row_stride}; }

  template <std::same_as<const T> ReadOnly>
  operator Matrix<ReadOnly>() const {
    return {data, rows, cols, row_stride, col_stride};
  }
};

}  // namespace arcweld
