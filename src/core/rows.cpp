#include "core/rows.h"

#include <algorithm>

namespace arcweld {
namespace {

Rows over_leading_axes(const TensorView& tensor, int axes) {
  Rows rows{.data = tensor.data(), .dtype = tensor.dtype(), .count = 1, .width = 1};
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t size = tensor.shape()[axis];
    const int64_t stride = tensor.strides()[axis];
    rows.count *= size;
    if (size == 1) continue;
    const bool continues_previous = rows.rank > 0 && rows.strides[rows.rank - 1] == size * stride;
    if (!continues_previous) rows.sizes[rows.rank++] = 1;
    rows.sizes[rows.rank - 1] *= size;
    rows.strides[rows.rank - 1] = stride;
  }
  return rows;
}

}  // namespace

Rows Rows::of_vectors(const TensorView& tensor) {
  const int last = tensor.rank() - 1;
  Rows rows = over_leading_axes(tensor, last);
  rows.width = tensor.shape()[last];
  if (rows.width > 1) rows.column_stride = tensor.strides()[last];
  return rows;
}

Rows Rows::of_scalars(const TensorView& tensor) { return over_leading_axes(tensor, tensor.rank()); }

bool Rows::is_vectorizable() const {
  const auto keeps_alignment = [&](int64_t stride) { return stride * size_of(dtype) % 16 == 0; };
  return column_stride == 1 && is_aligned(data, 16) && std::ranges::all_of(strides, keeps_alignment);
}

}  // namespace arcweld
