// The choice of back end, and the description of the build.
#include "arcweld/info.h"

#include "arcweld/error.h"
#include "core/site.h"
#include "core/text.h"
#include "cuda/device.h"
#include "gemm/cpu/multiply.h"

namespace arcweld {

std::string_view to_string(Backend backend) {
  constexpr std::array kNames{"cpu", "portable", "hopper"};
  return kNames.at(static_cast<size_t>(backend));
}

Site Site::of(Device device, const Context& context) {
  if (!device.is_cuda()) return {device, Backend::kCpu, context};
  if constexpr (kHasCuda) {
    const bool hopper = kHasHopper && !context.force_portable && gpu::is_hopper(device);
    return {device, hopper ? Backend::kHopper : Backend::kPortable, context};
  } else {
    throw DeviceError(concat("Arcweld was built without CUDA, but a tensor is on ", to_string(device),
                             ": build it again with nvcc on the PATH"));
  }
}

std::optional<Backend> backend(Device device, const Context& context) {
  if (!device.is_cuda()) return Backend::kCpu;
  if constexpr (kHasCuda) {
    if (gpu::has_code_for(device)) return Site::of(device, context).backend;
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
