// Rows, cut into pieces of 16 bytes' worth of columns. The cut is the same in every layout, and so are sums over it.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "cuda/pack.cuh"

namespace arcweld::moe {

// With `kIsAligned`, every piece of every tensor is whole, and one aligned access. Without, a piece is read element by
// element, and the last of a row is filled up with zeros.
template <class T, bool kIsAligned>
struct Pieces {
  static constexpr int kSize = gpu::kVectorSize<T>;
  static constexpr bool kHasWholeAccesses = kIsAligned;
  using Piece = gpu::Pack<T, kSize>;

  ARCWELD_DEVICE static int64_t offset(const Rows& rows, int column) {
    return kIsAligned ? column : column * rows.column_stride;
  }

  ARCWELD_DEVICE static const T* find(const Rows& rows, int row, int column) {
    return rows.row<T>(row) + offset(rows, column);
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

  // A matrix's rows are found without a branch, so several of these loads can be in flight.
  ARCWELD_DEVICE static Piece load_from_matrix(const Rows& rows, int row, int column) {
    return load(static_cast<const T*>(rows.data) + row * rows.strides[0] + offset(rows, column), rows, column);
  }

  // Into a contiguous matrix.
  ARCWELD_DEVICE static void store(void* matrix, int width, int row, int column, const Piece& piece) {
    T* first = static_cast<T*>(matrix) + int64_t{row} * width + column;
    if (kIsAligned || (column + kSize <= width && reinterpret_cast<std::uintptr_t>(first) % sizeof(Piece) == 0)) {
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
