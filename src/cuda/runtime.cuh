// The host's side of CUDA: errors, the current device, and launches.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "core/common.h"
#include "core/site.h"
#include "cuda/device.h"

namespace arcweld::gpu {

// Throw DeviceError, saying that we failed to do `action`.
void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);

// Found at run time, so that the library loads on a machine with no driver.
void* find_driver_function(const char* name);

// Makes a device current, and then restores the thread's context.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 0;  // Blocks in each, for a kernel that takes that from its launch.
  // The most of any launch, for a kernel whose `shared_bytes` vary: all threads of the process share its limit.
  int most_shared_bytes = 0;
};

// The stream that one op launches on, with its device current.
//
// Hopper's back end launches with PDL: a kernel may start before the one ahead of it has finished. So every kernel
// begins with `await_previous_kernel()`.
class Stream {
 public:
  explicit Stream(const Site& site) : guard_(site.device), site_(site) {}

  [[nodiscard]] Device device() const { return site_.device; }

  void zero(void* memory, size_t bytes) const {
    if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, handle()), "zero memory");
  }

  // An empty grid launches nothing.
  template <class... Params, class... Args>
  void launch(void (*kernel)(Params...), Grid grid, const Args&... args) const {
    constexpr int kDefaultSharedLimit = 40 << 10;  // 48 KiB, less room for a kernel's static shared memory.
    constexpr int kPortableCluster = 8;
    if (grid.blocks == 0) return;
    if (grid.shared_bytes > kDefaultSharedLimit) {
      const int limit = grid.most_shared_bytes > 0 ? grid.most_shared_bytes : grid.shared_bytes;
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "reserve shared memory");
    }
    if (grid.cluster > kPortableCluster) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allow a large cluster");
    }
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (site_.is_hopper()) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 0) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    }
    const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                    .blockDim = static_cast<unsigned>(grid.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                    .stream = handle(),
                                    .attrs = attributes,
                                    .numAttrs = count};
    check(cudaLaunchKernelEx(&config, kernel, args...), "launch a kernel");
  }

 private:
  [[nodiscard]] cudaStream_t handle() const { return static_cast<cudaStream_t>(site_.context.stream); }

  DeviceGuard guard_;
  Site site_;
};

}  // namespace arcweld::gpu
