// A kernel's branch on a float type that isn't worth another copy of the kernel.
#pragma once

#include "cuda/floats.cuh"

namespace arcweld::gpu {

// `with_float_type` on the device: calls `visit` with a zero of the type that `dtype` names.
template <class Visit>
ARCWELD_DEVICE auto with_element(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

}  // namespace arcweld::gpu
