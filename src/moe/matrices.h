// Tensors whose last two dimensions are a matrix: [rows, cols], or [E, rows, cols] with one for each expert.
#pragma once

#include <array>
#include <utility>

#include "core/matrix_of.h"
#include "gemm/operands.h"

namespace arcweld::moe {

template <class T>
gemm::Stack<T> stack_of(const TensorView& tensor) {
  const Matrix<T> first = matrix_of<T>(tensor);
  const int count = static_cast<int>(tensor.shape()[0]);
  return {first, count, count > 1 ? tensor.strides()[0] : first.row_stride};
}

template <class View>
View transposed(const View& tensor) {
  const auto swapped = [](const Dims& dims) {
    return dims.size() == 2 ? Dims{dims[1], dims[0]} : Dims{dims[0], dims[2], dims[1]};
  };
  return {const_cast<void*>(tensor.data()), tensor.dtype(), swapped(tensor.shape()), swapped(tensor.strides()),
          tensor.device()};
}

// A contiguous matrix of `like`'s type and device.
inline MutableTensorView take_matrix(Arena& arena, const TensorView& like, int64_t rows, int64_t cols) {
  return {arena.take<std::byte>(rows * cols * size_of(like.dtype())), like.dtype(), {rows, cols}, like.device()};
}

}  // namespace arcweld::moe
