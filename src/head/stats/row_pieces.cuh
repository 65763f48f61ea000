// Rows of a head's tensors and gradients, 16 bytes at a time. A layout that isn't `kAligned` gives the same pieces.
#pragma once

#include "cuda/pack.cuh"
#include "head/operands.h"

namespace arcweld::head {

template <class T, bool kAligned>
struct Pieces {
  static constexpr int kSize = gpu::kVectorSize<T>;
  static constexpr int kWarpCols = kSize * gpu::kWarpSize;
  using Element = T;
  using Piece = gpu::Pack<T, kSize>;

  // From a column inside the row. Past its end there are zeros.
  ARCWELD_DEVICE static Piece load(const Rows& rows, const T* row, int col) {
    if constexpr (kAligned) {
      return *reinterpret_cast<const Piece*>(row + col);
    } else {
      float values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = col + i < rows.width ? static_cast<float>(row[(col + i) * rows.column_stride]) : 0.0F;
      }
      return Piece::rounded(values);
    }
  }

  ARCWELD_DEVICE static void store(const Gradient& gradient, bool accumulates, int64_t row, int width, int col,
                                   const float (&values)[kSize]) {
    const int64_t at = row * width + col;
    if (kAligned && !accumulates && (sizeof(T) == sizeof(float) || gradient.dtype != DType::kFloat32)) {
      *reinterpret_cast<Piece*>(static_cast<T*>(gradient.data) + at) = Piece::rounded(values);
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (col + i >= width) break;
      const float before = accumulates ? static_cast<const float*>(gradient.data)[at + i] : 0.0F;
      gpu::store_float(gradient.data, gradient.dtype, at + i, before + values[i]);
    }
  }
};

// Calls `visit` with the `Pieces` that suit these tensors.
template <class Visit>
void with_pieces(const Operands& head, const Gradients& gradients, const Visit& visit) {
  gpu::with_float_type(head.hidden.dtype, [&]<class T>(T) {
    const bool are_aligned = head.width % gpu::kVectorSize<T> == 0 && head.hidden.is_vectorizable() &&
                             head.weight.is_vectorizable() && is_aligned(gradients.hidden.data, 16) &&
                             is_aligned(gradients.weight.data, 16);
    return are_aligned ? visit(Pieces<T, true>{}) : visit(Pieces<T, false>{});
  });
}

}  // namespace arcweld::head
