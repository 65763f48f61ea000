// Two GEMMs whose results have one shape, for a `DualEpilogue`, which needs a tile of both at once.
//
// A dual mainloop takes each side's K from here, and ignores that of its scheduler's tiles.
#pragma once

#include "arcweld/tensor.h"
#include "gemm/problems.cuh"

namespace arcweld::gemm {

// A matrix whose element type is chosen at run time.
struct AnyMatrix {
  AnyMatrix() = default;
  template <class T>
  AnyMatrix(const Matrix<T>& matrix, DType dtype)
      : untyped{const_cast<std::remove_const_t<T>*>(matrix.data), matrix.rows, matrix.cols, matrix.row_stride,
                matrix.col_stride},
        dtype(dtype) {}

  template <class T>
  [[nodiscard]] ARCWELD_INLINE Matrix<T> as() const {
    return {static_cast<T*>(untyped.data), untyped.rows, untyped.cols, untyped.row_stride, untyped.col_stride};
  }

  Matrix<void> untyped;
  DType dtype = DType::kFloat32;
};

struct DualGemm {
  // a . b^T, of one type. The sides may differ in that, and in their K.
  struct Side {
    AnyMatrix a;
    AnyMatrix b;
    bool allows_tf32 = false;

    [[nodiscard]] ARCWELD_INLINE int k_size() const { return a.untyped.cols; }

    template <class T>
    [[nodiscard]] ARCWELD_INLINE Gemm<T, Major::kK, Major::kK> as() const {
      return {a.as<const T>(), b.as<const T>(), {}, allows_tf32};
    }
  };

  Side sides[2];
  AnyMatrix out{};
};

}  // namespace arcweld::gemm
