// Where one call runs: the launch context that every op hands to its back end.
#pragma once

#include <utility>

#include "arcweld/info.h"

namespace arcweld {

inline constexpr bool kHasCuda = ARCWELD_HAS_CUDA;
inline constexpr bool kHasHopper = ARCWELD_HAS_HOPPER;

struct Site {
  // Chooses the back end for tensors on `device`. Throws DeviceError for a GPU in a build without CUDA.
  static Site of(Device device, const Context& context);

  [[nodiscard]] bool is_cpu() const { return backend == Backend::kCpu; }
  [[nodiscard]] bool is_hopper() const { return backend == Backend::kHopper; }

  // The same GPU, for a problem that Hopper's kernels can't take.
  [[nodiscard]] Site portable() const { return {device, Backend::kPortable, context}; }

  // Calls `run_cuda(args..., site)` or `run_cpu(args..., context)`, from the namespace of the op's checked problem.
  template <class... Args>
  auto run(Args&&... args) const {
    if constexpr (kHasCuda) {
      if (!is_cpu()) return run_cuda(std::forward<Args>(args)..., *this);
    }
    return run_cpu(std::forward<Args>(args)..., context);
  }

  Device device;
  Backend backend;
  Context context;
};

}  // namespace arcweld
