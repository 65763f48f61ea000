// Rows, cut into pieces of 16 bytes' worth of columns. The cut is the same in every layout, and so are sums over it.
#pragma once

#include <bit>

#include "core/rows.h"
#include "cuda/pack.cuh"

namespace arcweld::moe {

// With `kIsAligned`, every piece of every tensor is whole, and one aligned access. Without, a piece moves element by
// element, and the last of a row is filled up with zeros.
template <class T, bool kIsAligned>
struct Pieces {
  static constexpr int kSize = gpu::kVectorSize<T>;
  using Element = T;
  using Piece = gpu::Pack<T, kSize>;

  ARCWELD_DEVICE static const T* find(const Rows& rows, int row, int column) {
    return rows.row<T>(row) + column * (kIsAligned ? 1 : rows.column_stride);
  }

  // The same for a matrix, whose rows need no division.
  ARCWELD_DEVICE static const T* find_in_matrix(const Rows& rows, int row, int column) {
    return static_cast<const T*>(rows.data) + row * rows.strides[0] + column * (kIsAligned ? 1 : rows.column_stride);
  }

  ARCWELD_DEVICE static Piece load(const T* first, const Rows& rows, int column) {
    if constexpr (kIsAligned) {
      return *reinterpret_cast<const Piece*>(first);
    } else {
      gpu::Vector<T> elements;
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        elements.values[i] = column + i < rows.width ? first[i * rows.column_stride] : T{};
      return reinterpret_cast<const Piece&>(elements);
    }
  }

  // Into a contiguous matrix.
  ARCWELD_DEVICE static void store(void* matrix, int width, int row, int column, const Piece& piece) {
    T* first = static_cast<T*>(matrix) + int64_t{row} * width + column;
    if constexpr (kIsAligned) {
      *reinterpret_cast<Piece*>(first) = piece;
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (column + i < width) first[i] = reinterpret_cast<const T*>(&piece)[i];
      }
    }
  }
};

}  // namespace arcweld::moe
