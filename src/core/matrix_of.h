// The matrix in a tensor's last two dimensions.
#pragma once

#include "arcweld/tensor.h"
#include "core/matrix.h"

namespace arcweld {

inline int row_count(const TensorView& tensor) { return static_cast<int>(tensor.shape()[tensor.rank() - 2]); }
inline int col_count(const TensorView& tensor) { return static_cast<int>(tensor.shape()[tensor.rank() - 1]); }
inline int64_t row_stride(const TensorView& tensor) { return tensor.strides()[tensor.rank() - 2]; }
inline int64_t col_stride(const TensorView& tensor) { return tensor.strides()[tensor.rank() - 1]; }

inline bool has_contiguous_rows(const TensorView& tensor) { return col_count(tensor) <= 1 || col_stride(tensor) == 1; }

// The tensor's first matrix. The stride of a dimension of size 1 means nothing, and is made a usual one.
template <class T>
Matrix<T> matrix_of(const TensorView& tensor) {
  return {static_cast<T*>(const_cast<void*>(tensor.data())), row_count(tensor), col_count(tensor),
          row_count(tensor) > 1 ? row_stride(tensor) : col_count(tensor),
          col_count(tensor) > 1 ? col_stride(tensor) : 1};
}

}  // namespace arcweld
