#include "arcweld/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "arcweld/error.h"
#include "core/common.h"
#include "core/text.h"

namespace arcweld {
namespace {

Dims contiguous_strides(const Dims& shape) {
  std::array<int64_t, kMaxRank> strides{};
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return Dims(std::span(strides).first(shape.size()));
}

}  // namespace

std::string_view to_string(DType dtype) {
  constexpr std::array kNames{"bfloat16", "float16", "float32", "int32", "int64", "uint8", "bool"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string to_string(Device device) { return device.is_cuda() ? concat("cuda:", device.index) : "cpu"; }

std::string to_string(const Dims& dims) { return concat("[", join(dims, ", ", std::identity{}), "]"); }

Dims::Dims(std::span<const int64_t> values) : size_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) {
    throw ValueError(concat("a tensor must have at most ", kMaxRank, " dimensions, but has ", values.size()));
  }
  // A fixed count keeps this inline, where a copy would call memmove for every shape of every call.
  for (size_t axis = 0; axis < kMaxRank; ++axis) values_[axis] = axis < values.size() ? values[axis] : 0;
}

TensorView::TensorView(const void* data, DType dtype, const Dims& shape, Device device)
    : TensorView(data, dtype, shape, contiguous_strides(shape), device) {}

TensorView::TensorView(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data_(data), dtype_(dtype), device_(device), shape_(shape), strides_(strides) {
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    throw ValueError(concat("a tensor's sizes must not be negative, but are ", to_string(shape)));
  }
  if (strides.size() != shape.size()) {
    throw ValueError(concat("a tensor of shape ", to_string(shape), " must have ", shape.size(), " strides, but has ",
                            to_string(strides)));
  }
}

int64_t TensorView::numel() const { return std::reduce(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies{}); }

bool TensorView::is_contiguous() const {
  const Dims expected = contiguous_strides(shape_);
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape_[axis] > 1 && strides_[axis] != expected[axis]) return numel() == 0;
  }
  return true;
}

}  // namespace arcweld
