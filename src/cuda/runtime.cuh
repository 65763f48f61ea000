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

  // Makes the device's primary context current, in place of any other that is.
  void enter_primary_context(Device device);

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

// Every share of a Hopper GPU has room for a cluster of this size, since its multiprocessors come in pairs.
inline constexpr int kSureCluster = 2;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 0;  // Blocks in each.
  // The most of any launch, for a kernel whose `shared_bytes` vary: all threads of the process share its limit.
  int most_shared_bytes = 0;
};

// One launch as CUDA takes it. Making it raises the kernel's limits to what the grid needs.
class LaunchConfig {
 public:
  LaunchConfig(const void* kernel, const Grid& grid, const Site& site);
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  [[nodiscard]] const cudaLaunchConfig_t* get() const { return &config_; }

  // How many of the grid's clusters the stream's share of the GPU holds at once, when nothing else runs.
  [[nodiscard]] int resident_clusters() const;

 private:
  const void* kernel_;
  cudaLaunchAttribute attributes_[3] = {};
  cudaLaunchConfig_t config_;
};

// The same on the whole GPU, even if a green context is current.
int resident_clusters_of_device(const void* kernel, const Grid& grid, Device device);

// The stream that one op launches on, with its device current.
//
// Hopper's back end launches with PDL: a kernel may start before the one ahead of it has finished. So every kernel
// begins with `await_previous_kernel()`.
class Stream {
 public:
  explicit Stream(const Site& site) : guard_(site.device), site_(site) {}

  [[nodiscard]] Device device() const { return site_.device; }

  void zero(void* memory, size_t bytes) const {
    auto* const stream = static_cast<cudaStream_t>(site_.context.stream);
    if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, stream), "zero memory");
  }

  // An empty grid launches nothing.
  template <class... Params, class... Args>
  void launch(void (*kernel)(Params...), Grid grid, const Args&... args) const {
    if (grid.blocks == 0) return;
    const LaunchConfig config(reinterpret_cast<const void*>(kernel), grid, site_);
    check(cudaLaunchKernelEx(config.get(), kernel, args...), "launch a kernel");
  }

  // False, with nothing launched, if the stream's share of the GPU, such as a green context, has no room for a cluster.
  template <class... Params, class... Args>
  [[nodiscard]] bool try_launch(void (*kernel)(Params...), Grid grid, const Args&... args) const {
    if (grid.blocks == 0) return true;
    const LaunchConfig config(reinterpret_cast<const void*>(kernel), grid, site_);
    if (grid.cluster > kSureCluster && config.resident_clusters() == 0) return false;
    check(cudaLaunchKernelEx(config.get(), kernel, args...), "launch a kernel");
    return true;
  }

 private:
  DeviceGuard guard_;
  Site site_;
};

}  // namespace arcweld::gpu
