// Runs a test on each back end, with buffers on its device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#if ARCWELD_HAS_CUDA
#include <cuda_runtime.h>
#endif

#include "arcweld/context.h"
#include "arcweld/error.h"
#include "arcweld/info.h"
#include "arcweld/tensor.h"

namespace arcweld::testing {

template <class T>
class Buffer {
 public:
  Buffer(Device device, const std::vector<T>& values) : device_(device), size_(values.size()) {
#if ARCWELD_HAS_CUDA
    if (device.is_cuda()) {
      void* memory = nullptr;
      EXPECT_EQ(cudaMalloc(&memory, size_ * sizeof(T)), cudaSuccess);
      memory_.reset(static_cast<T*>(memory), cudaFree);
    }
#endif
    if (!device.is_cuda()) memory_ = std::make_shared<T[]>(size_);
    copy(memory_.get(), values.data());
  }

  [[nodiscard]] std::span<T> span() const { return {memory_.get(), size_}; }
  [[nodiscard]] MutableTensorView view(DType dtype, const Dims& shape) const {
    return {memory_.get(), dtype, shape, device_};
  }
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_);
    copy(values.data(), memory_.get());
    return values;
  }

 private:
  void copy(T* to, const T* from) const {
#if ARCWELD_HAS_CUDA
    if (device_.is_cuda()) {
      EXPECT_EQ(cudaMemcpy(to, from, size_ * sizeof(T), cudaMemcpyDefault), cudaSuccess);
      return;
    }
#endif
    std::copy_n(from, size_, to);
  }

  Device device_;
  std::size_t size_;
  std::shared_ptr<T[]> memory_;
};

class OnBackend : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (backend(device(), context()) != GetParam()) GTEST_SKIP() << "needs a GPU for this back end";
  }

  static Device device() { return GetParam() == Backend::kCpu ? Device::cpu() : Device::cuda(); }
  static Context context() { return {.force_portable = GetParam() == Backend::kPortable}; }

  // Calls an op with a misaligned workspace of exactly the size that it asks for, full of 0xFF, and checks that the
  // bytes on either side survive.
  template <class Measure, class Run, class... Args>
  static void call(Measure measure, Run run, const Args&... args) {
    constexpr std::size_t kGuard = 1023;
    constexpr std::byte kFill{0xFF};
    Context with_workspace = context();
    const std::size_t bytes = measure(args..., with_workspace);
    const Buffer<std::byte> memory(device(), std::vector(bytes + 2 * kGuard, kFill));
    with_workspace.workspace = memory.span().subspan(kGuard, bytes);
    run(args..., with_workspace);

    std::vector<std::byte> guards = memory.read();
    guards.erase(guards.begin() + kGuard, guards.end() - kGuard);
    EXPECT_EQ(guards, std::vector(2 * kGuard, kFill));
  }
};

inline auto all_backends() { return ::testing::Values(Backend::kCpu, Backend::kPortable, Backend::kHopper); }
inline std::string backend_name(const ::testing::TestParamInfo<Backend>& info) {
  return std::string(to_string(info.param));
}

}  // namespace arcweld::testing
