#include "arcweld/error.h"
#include "core/text.h"
#include "cuda/floats.cuh"
#include "cuda/runtime.cuh"

namespace arcweld::gpu {
namespace {

// Compiled for the same architectures as every portable kernel.
__global__ void sample_kernel() {}

// Each thread remembers its last answer: to ask again would add a few percent to a decode op's time on the host.
template <cudaDeviceAttr kName>
int attribute(Device device) {
  thread_local Device asked = Device::cpu();
  thread_local int value = 0;
  if (asked != device) {
    int answer = 0;
    check(cudaDeviceGetAttribute(&answer, kName, device.index), "query the device");
    asked = device;
    value = answer;
  }
  return value;
}

CUcontext current_context() {
  static const auto get = reinterpret_cast<decltype(&cuCtxGetCurrent)>(find_driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  check(get(&context), "query the current context");
  return context;
}

}  // namespace

void fail_to_dispatch(DType dtype) { throw TypeError(concat("Arcweld has no such kernel for ", to_string(dtype))); }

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
  int current = 0;
  check(cudaGetDevice(&current), "query the current device");
  if (current != device.index) enter_primary_context(device);
  // A new thread, such as autograd's, has no context until the runtime needs one. A tensor map is the driver's.
  if (current_context() == nullptr) check(cudaSetDevice(device.index), "select the device");
}

void DeviceGuard::enter_primary_context(Device device) {
  static const auto set_context = reinterpret_cast<decltype(&cuCtxSetCurrent)>(find_driver_function("cuCtxSetCurrent"));
  if (restore_ != nullptr) return;
  previous_ = current_context();
  check(cudaSetDevice(device.index), "select the device");
  restore_ = set_context;
}

DeviceGuard::~DeviceGuard() {
  if (restore_ != nullptr) restore_(previous_);
}

LaunchConfig::LaunchConfig(const void* kernel, const Grid& grid, const Site& site)
    : kernel_(kernel),
      config_{.gridDim = static_cast<unsigned>(grid.blocks),
              .blockDim = static_cast<unsigned>(grid.threads),
              .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
              .stream = static_cast<cudaStream_t>(site.context.stream),
              .attrs = attributes_,
              .numAttrs = 0} {
  constexpr int kDefaultSharedLimit = 40 << 10;  // 48 KiB, less room for a kernel's static shared memory.
  constexpr int kPortableCluster = 8;
  if (grid.shared_bytes > kDefaultSharedLimit) {
    const int limit = grid.most_shared_bytes > 0 ? grid.most_shared_bytes : grid.shared_bytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "reserve shared memory");
  }
  if (grid.cluster > kPortableCluster) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allow a large cluster");
  }

  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  };
  if (site.is_hopper()) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 0) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  // By default each block of a cluster needs a multiprocessor of its own, in pairs that both have room, all in one GPC.
  // Another stream's kernel that holds a few in each GPC then holds up the whole grid until it ends. A cluster of two
  // needs just one pair, and is faster there when arithmetic is what limits it.
  if (grid.cluster > 2) {
    add(cudaLaunchAttributeClusterSchedulingPolicyPreference).clusterSchedulingPolicyPreference =
        cudaClusterSchedulingPolicyLoadBalancing;
  }
}

int LaunchConfig::resident_clusters() const {
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, kernel_, &config_), "count clusters");
  return count;
}

int resident_clusters_of_device(const void* kernel, const Grid& grid, Device device) {
  DeviceGuard guard(device);
  guard.enter_primary_context(device);
  return LaunchConfig(kernel, grid, {device, Backend::kHopper, {}}).resident_clusters();
}

bool is_hopper(Device device) { return attribute<cudaDevAttrComputeCapabilityMajor>(device) == 9; }

int multiprocessor_count(Device device) { return attribute<cudaDevAttrMultiProcessorCount>(device); }

bool has_code_for(Device device) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || device.index < 0 || device.index >= count) return false;
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, sample_kernel) == cudaSuccess;
}

}  // namespace arcweld::gpu
