// TMA's description of a matrix in global memory.
#pragma once

#include "cuda/runtime.cuh"
#include "gemm/matrix.h"

namespace arcweld::gpu {

// A box is this many 16-bit elements wide: the 128 bytes that the swizzle spans.
inline constexpr int kBoxCols = 64;

// `matrix` isn't empty, and has contiguous rows that start on 16 bytes.
template <class T>
CUtensorMap make_tensor_map(const Matrix<T>& matrix, int box_rows) {
  static_assert(sizeof(T) == 2);
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(find_driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = matrix.row_stride * sizeof(T);
  const cuuint32_t box[] = {kBoxCols, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  check(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<std::remove_const_t<T>*>(matrix.data), sizes,
               &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to TMA");
  return map;
}

}  // namespace arcweld::gpu
