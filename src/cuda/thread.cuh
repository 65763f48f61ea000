// Where a thread stands in its warp, its block and its stream.
#pragma once

#include "core/common.h"

#define ARCWELD_DEVICE __device__ __forceinline__

namespace arcweld::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kWarpsPerWarpgroup = kWarpgroupSize / kWarpSize;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

ARCWELD_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
ARCWELD_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
ARCWELD_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
ARCWELD_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
ARCWELD_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
ARCWELD_DEVICE int warp_index_in_group() { return static_cast<int>(threadIdx.x % kWarpgroupSize / kWarpSize); }
ARCWELD_DEVICE int warp_index_in_grid() {
  return block_index() * static_cast<int>(blockDim.x / kWarpSize) + warp_index();
}

// The shuffle tells the compiler that a warp agrees on this, so what follows from it can use uniform registers.
ARCWELD_DEVICE int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// Waits until the kernel ahead in the stream has finished and its writes are visible, and lets the one behind start up.
// Comes before any access to global memory. Loads through `__ldg` or `const __restrict__` may be moved above it.
ARCWELD_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, but the kernel behind starts up only after the wait. So just that one moves in early. With a whole chain
// waiting, a small grid's blocks crowd into whichever multiprocessors have room, and can take twice as long.
ARCWELD_DEVICE void await_previous_kernel_then_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the arithmetic behind an integer or a pointer in this place. The compiler would repeat it in every loop, or
// sink it below `await_previous_kernel`, above which it is free.
template <class T>
ARCWELD_DEVICE T computed_here(T value) {
  if constexpr (sizeof(T) == sizeof(uint64_t)) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Asks for global memory to be brought into L2. Both arguments are multiples of 16 bytes. Does nothing before Hopper.
ARCWELD_DEVICE void prefetch_to_l2([[maybe_unused]] const void* global, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
#endif
}

// `__syncthreads()` for warps that have different roles, and so come to it from different places. `bar.sync`
// would promise that they all run one instruction.
ARCWELD_DEVICE void block_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }

ARCWELD_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory.
template <class Storage>
ARCWELD_DEVICE Storage& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Storage*>(bytes);
}

}  // namespace arcweld::gpu
