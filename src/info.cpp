// The choice of back end, and the description of the build.
#include "arcweld/info.h"

#include "arcweld/error.h"
#include "core/backend.h"
#include "core/text.h"
#include "cuda/device.h"
#include "gemm/cpu_product.h"

namespace arcweld {

std::string_view to_string(Backend backend) {
  constexpr std::array kNames{"cpu", "portable", "hopper"};
  return kNames.at(static_cast<size_t>(backend));
}

Backend select_backend(Device device, const Context& context) {
  if (!device.is_cuda()) return Backend::kCpu;
  if constexpr (kHasCuda) {
    const bool hopper = kHasHopper && !context.force_portable && gpu::is_hopper(device);
    return hopper ? Backend::kHopper : Backend::kPortable;
  } else {
    throw DeviceError(concat("Arcweld was built without CUDA, but a tensor is on ", to_string(device),
                             ": build it again with nvcc on the PATH"));
  }
}

std::optional<Backend> backend(Device device, const Context& context) {
  if (!device.is_cuda()) return Backend::kCpu;
  if constexpr (kHasCuda) {
    if (gpu::has_code_for(device)) return select_backend(device, context);
  }
  return std::nullopt;
}

BuildInfo build_info() {
  return {.version = ARCWELD_VERSION,
          .compiler = ARCWELD_COMPILER,
          .cuda_version = ARCWELD_CUDA_VERSION,
          .cuda_architectures = ARCWELD_CUDA_TARGETS,
          .cpu_vectors = cpu::instruction_set()};
}

}  // namespace arcweld
