// A kernel that lets the next one in the stream start at once, and writes that one's arguments much later.
#pragma once

#include "backends.h"
#include "cuda/thread.cuh"

namespace arcweld::testing {

template <class T>
__global__ void copy_late_kernel(const T* source, T* destination, int count) {
  constexpr int64_t kDelayCycles = 10'000'000;
  gpu::await_previous_kernel();
  for (const int64_t start = clock64(); clock64() - start < kDelayCycles;) {
  }
  for (int i = gpu::thread_index(); i < count; i += static_cast<int>(blockDim.x)) destination[i] = source[i];
}

// Call the op under test once beforehand: loading its kernel takes longer than the delay.
template <class T>
void copy_late(const Buffer<T>& source, const Buffer<T>& destination, cudaStream_t stream = nullptr) {
  const cudaLaunchConfig_t one_block{.gridDim = 1, .blockDim = 256, .stream = stream};
  EXPECT_EQ(cudaLaunchKernelEx(&one_block, copy_late_kernel<T>, source.span().data(), destination.span().data(),
                               static_cast<int>(source.span().size())),
            cudaSuccess);
}

}  // namespace arcweld::testing
