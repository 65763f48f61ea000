// Two ways for an op to get less than a whole GPU: a green context, and another stream's kernel.
#pragma once

#include <memory>

#include <cuda.h>
#include <cuda/std/chrono>

#include "backends.h"

// Looked up at run time, so that the tests start on a machine with no driver.
#define ARCWELD_DRIVER(function) ::arcweld::testing::driver_function<decltype(&(function))>(#function)

namespace arcweld::testing {

template <class Function>
Function driver_function(const char* name) {
  constexpr unsigned kWithGreenStreams = 12050;
  void* function = nullptr;
  EXPECT_EQ(cudaGetDriverEntryPointByVersion(name, &function, kWithGreenStreams, cudaEnableDefault), cudaSuccess);
  return reinterpret_cast<Function>(function);
}

inline std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return {stream, cudaStreamDestroy};
}

// Some of the GPU's multiprocessors. Fewer than 8 are taken with no regard for clusters.
class GreenContext {
 public:
  explicit GreenContext(unsigned multiprocessors) {
    const unsigned flags = multiprocessors < 8 ? CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING : 0;
    CUdevResource whole{};
    CUdevResource part{};
    CUdevResourceDesc description = nullptr;
    unsigned parts = 1;
    EXPECT_EQ(ARCWELD_DRIVER(cuDeviceGetDevResource)(0, &whole, CU_DEV_RESOURCE_TYPE_SM), CUDA_SUCCESS);
    EXPECT_EQ(ARCWELD_DRIVER(cuDevSmResourceSplitByCount)(&part, &parts, &whole, nullptr, flags,
                                                          std::min(multiprocessors, whole.sm.smCount / 8 * 8)),
              CUDA_SUCCESS);
    EXPECT_EQ(ARCWELD_DRIVER(cuDevResourceGenerateDesc)(&description, &part, 1), CUDA_SUCCESS);
    EXPECT_EQ(ARCWELD_DRIVER(cuGreenCtxCreate)(&green_, description, 0, CU_GREEN_CTX_DEFAULT_STREAM), CUDA_SUCCESS);
    EXPECT_EQ(ARCWELD_DRIVER(cuGreenCtxStreamCreate)(&stream_, green_, CU_STREAM_NON_BLOCKING, 0), CUDA_SUCCESS);
  }
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
  ~GreenContext() {
    cudaStreamDestroy(stream_);
    ARCWELD_DRIVER(cuGreenCtxDestroy)(green_);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }

  // Calls `work` with this context current, and checks that it still is afterwards.
  template <class Work>
  void while_current(const Work& work) const {
    CUcontext context = nullptr;
    CUcontext popped = nullptr;
    ASSERT_EQ(ARCWELD_DRIVER(cuCtxFromGreenCtx)(&context, green_), CUDA_SUCCESS);
    ASSERT_EQ(ARCWELD_DRIVER(cuCtxPushCurrent)(context), CUDA_SUCCESS);
    EXPECT_NO_THROW(work());
    ASSERT_EQ(ARCWELD_DRIVER(cuCtxPopCurrent)(&popped), CUDA_SUCCESS);
    EXPECT_EQ(popped, context);
  }

 private:
  CUgreenCtx green_ = nullptr;
  CUstream stream_ = nullptr;
};

// In host memory, which both sides read while the kernel runs.
struct HoldingFlags {
  static constexpr int kMostBlocks = 32;
  static constexpr int kPatienceSeconds = 5;

  volatile bool is_holding[kMostBlocks];
  volatile bool is_released;
  volatile bool gave_up;
};

// A block takes all of a multiprocessor's shared memory, and keeps it until it is released.
static __global__ void hold_multiprocessors(HoldingFlags* flags) {
  namespace chrono = ::cuda::std::chrono;
  const auto deadline = chrono::system_clock::now() + chrono::seconds(int{HoldingFlags::kPatienceSeconds});
  flags->is_holding[blockIdx.x] = true;
  while (!flags->is_released) {
    if (chrono::system_clock::now() < deadline) continue;
    flags->gave_up = true;
    return;
  }
}

// Whether `work` returns while another stream's kernel holds a quarter of the multiprocessors, as a collective's may.
// It must load no kernel and free no memory, since either waits for the whole GPU.
template <class Work>
bool finishes_beside_another_kernel(const Work& work) {
  cudaDeviceProp gpu{};
  EXPECT_EQ(cudaGetDeviceProperties(&gpu, 0), cudaSuccess);
  const int blocks = std::min(gpu.multiProcessorCount / 4, HoldingFlags::kMostBlocks);
  const auto bytes = static_cast<int>(gpu.sharedMemPerBlockOptin);
  EXPECT_EQ(cudaFuncSetAttribute(hold_multiprocessors, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
            cudaSuccess);
  void* memory = nullptr;
  EXPECT_EQ(cudaMallocHost(&memory, sizeof(HoldingFlags)), cudaSuccess);
  const std::shared_ptr<HoldingFlags> flags(new (memory) HoldingFlags{}, cudaFreeHost);

  const auto stream = make_stream();
  const cudaLaunchConfig_t holders{.gridDim = static_cast<unsigned>(blocks),
                                   .blockDim = 1,
                                   .dynamicSmemBytes = static_cast<size_t>(bytes),
                                   .stream = stream.get()};
  EXPECT_EQ(cudaLaunchKernelEx(&holders, hold_multiprocessors, flags.get()), cudaSuccess);
  for (int block = 0; block < blocks; ++block) {
    while (!flags->is_holding[block] && cudaStreamQuery(stream.get()) == cudaErrorNotReady) {
    }
  }
  work();
  flags->is_released = true;
  EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
  return !flags->gave_up;
}

}  // namespace arcweld::testing
