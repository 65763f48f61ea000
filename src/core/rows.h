// A tensor of any rank and strides, read as a list of rows. Kernels take it by value.
#pragma once

#include "arcweld/tensor.h"
#include "core/common.h"

namespace arcweld {

struct Rows {
  // Rows along the last dimension.
  static Rows of_vectors(const TensorView& tensor);
  // One row for each element.
  static Rows of_scalars(const TensorView& tensor);

  template <class T>
  [[nodiscard]] ARCWELD_INLINE const T* row(int64_t index) const {
    return static_cast<const T*>(data) + offset(index);
  }

  // The value of an int32 or int64 scalar row.
  [[nodiscard]] ARCWELD_INLINE int64_t integer(int64_t index) const {
    const int64_t at = offset(index);
    return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[at] : static_cast<const int64_t*>(data)[at];
  }

  [[nodiscard]] ARCWELD_INLINE int64_t offset(int64_t index) const {
    int64_t result = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Rarely entered, and its divisions are long.
#endif
    for (int axis = rank - 1; axis > 0; --axis) {
      // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): `rank` never exceeds the arrays.
      result += index % sizes[axis] * strides[axis];
      index /= sizes[axis];
    }
    return result + index * strides[0];
  }

  // Whether every row can be read in aligned pieces of 16 bytes.
  [[nodiscard]] bool is_vectorizable() const;

  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  int64_t width = 0;
  int64_t column_stride = 1;
  // The leading dimensions, merged where their strides allow, so that the usual tensor needs no division.
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};
};

}  // namespace arcweld
