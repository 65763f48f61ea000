// TMA's description of matrices in global memory.
#pragma once

#include "core/matrix.h"
#include "cuda/runtime.cuh"

namespace arcweld::gpu {

// A box is this many 16-bit elements wide: the 128 bytes that the swizzle spans.
inline constexpr int kBoxCols = 64;

// A dimension outside a matrix's two.
struct OuterAxis {
  int64_t size;
  int64_t stride;  // In elements.
};

// Describes copies of `matrix` along any `axes`. It isn't empty, and has contiguous rows that start on 16 bytes. A box
// lies in one copy.
template <class T, std::same_as<OuterAxis>... Axes>
CUtensorMap make_tensor_map(const Matrix<T>& matrix, int box_rows, const Axes&... axes) {
  static_assert(sizeof(T) == 2 && sizeof...(axes) <= 2);
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(find_driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows),
                              static_cast<cuuint64_t>(axes.size)...};
  const cuuint64_t stride_bytes[] = {matrix.row_stride * sizeof(T), axes.stride * sizeof(T)...};
  const cuuint32_t box[] = {kBoxCols, static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map{};
  check(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, std::size(sizes), const_cast<std::remove_const_t<T>*>(matrix.data),
               sizes, stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to TMA");
  return map;
}

}  // namespace arcweld::gpu
