// The checks of float tensors that kernels take as rows. An absent one gives null data.
#pragma once

#include "core/checks.h"
#include "layer/norm.h"

namespace arcweld::norm {

using Shape = std::initializer_list<Dim>;

inline Rows check_input(Checks& check, std::string_view name, const std::optional<TensorView>& tensor, Shape shape) {
  if (!tensor) return {};
  check.tensor(name, *tensor).floating().shape(shape);
  return Rows::of_vectors(*tensor);
}

inline Output check_output(Checks& check, std::string_view name, const std::optional<MutableTensorView>& tensor,
                           Shape shape) {
  if (!tensor) return {};
  check.tensor(name, *tensor).floating().shape(shape).contiguous();
  return {.data = tensor->mutable_data(), .dtype = tensor->dtype()};
}

}  // namespace arcweld::norm
