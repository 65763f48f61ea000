// A tensor as [B, T, heads, columns], with any strides. Kernels take it by value.
#pragma once

#include "arcweld/tensor.h"
#include "core/common.h"

namespace arcweld {

// An axis that the tensor lacks has stride 0.
struct HeadVectors {
  [[nodiscard]] ARCWELD_INLINE int64_t offset(int64_t batch, int64_t token, int head = 0, int column = 0) const {
    return batch * batch_stride + token * token_stride + head * head_stride + column * column_stride;
  }

  template <class T>
  [[nodiscard]] ARCWELD_INLINE T* token(int64_t batch, int64_t index) const {
    return static_cast<T*>(data) + offset(batch, index);
  }

  [[nodiscard]] ARCWELD_INLINE const std::byte* address(int64_t batch, int64_t token, int head = 0,
                                                        int column = 0) const {
    return static_cast<const std::byte*>(data) + offset(batch, token, head, column) * element_bytes;
  }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int element_bytes = static_cast<int>(size_of(dtype));
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t column_stride = 0;
};

}  // namespace arcweld
