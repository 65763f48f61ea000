#include "arcweld/error.h"
#include "core/text.h"
#include "cuda/runtime.cuh"

namespace arcweld::gpu {
namespace {

// Compiled for the same architectures as every portable kernel.
__global__ void sample_kernel() {}

int attribute(cudaDeviceAttr name, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device.index), "query the device");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw DeviceError(concat("Arcweld failed to ", action, ": ", cudaGetErrorString(status)));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw DeviceError(concat("Arcweld failed to ", action, ": CUDA driver error ", status));
}

void* find_driver_function(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault), "load the CUDA driver");
  if (function == nullptr) throw DeviceError(concat("the CUDA driver is too old for Arcweld: it lacks ", name));
  return function;
}

// Restores the context rather than the device number: setting a device that the thread never used would create a
// context there, and take memory on another rank's GPU.
DeviceGuard::DeviceGuard(Device device) {
  static const auto get_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(find_driver_function("cuCtxGetCurrent"));
  static const auto set_context = reinterpret_cast<decltype(&cuCtxSetCurrent)>(find_driver_function("cuCtxSetCurrent"));
  int current = 0;
  check(cudaGetDevice(&current), "query the current device");
  if (current == device.index) return;
  check(get_context(&previous_), "query the current context");
  check(cudaSetDevice(device.index), "select the device");
  restore_ = set_context;
}

DeviceGuard::~DeviceGuard() {
  if (restore_ != nullptr) restore_(previous_);
}

bool is_hopper(Device device) { return attribute(cudaDevAttrComputeCapabilityMajor, device) == 9; }

int multiprocessor_count(Device device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

bool has_code_for(Device device) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || device.index < 0 || device.index >= count) return false;
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, sample_kernel) == cudaSuccess;
}

}  // namespace arcweld::gpu
