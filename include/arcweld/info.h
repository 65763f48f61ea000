// What this build holds, and what it would run on a device.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

enum class Backend : std::uint8_t { kCpu, kPortable, kHopper };

/// "cpu", "portable" or "hopper".
ARCWELD_API std::string_view to_string(Backend backend);

/// The fastest back end for `device`, or nothing if this build can't run there. An op still hands to the portable
/// kernels what its Hopper kernel doesn't take.
ARCWELD_API std::optional<Backend> backend(Device device, const Context& context = {});

struct BuildInfo {
  std::string_view version;
  std::string_view compiler;
  std::string_view cuda_version;        ///< Empty in a build without CUDA.
  std::string_view cuda_architectures;  ///< Such as "sm_90a compute_80", where `compute_` is PTX.
  std::string_view cpu_vectors;         ///< The instruction set that the CPU back end chose on this machine.
};

ARCWELD_API BuildInfo build_info();

}  // namespace arcweld
