#pragma once

#include "arcweld/info.h"

namespace arcweld {

inline constexpr bool kHasCuda = ARCWELD_HAS_CUDA;
inline constexpr bool kHasHopper = ARCWELD_HAS_HOPPER;

// The back end for an op's tensors. Throws DeviceError for a GPU in a build without CUDA.
Backend select_backend(Device device, const Context& context);

}  // namespace arcweld
