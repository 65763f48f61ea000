#pragma once

#include <cstddef>
#include <span>

namespace arcweld {

/// How and where one call runs. Ops allocate no device memory, never synchronise, and may be called from any thread.
struct Context {
  /// Scratch memory on the tensors' device, at least as large as the op's `_workspace_bytes` function says. Its
  /// contents and alignment don't matter. It is in use until the op's work on `stream` has finished.
  std::span<std::byte> workspace{};
  /// The `cudaStream_t` to launch on. The CPU ignores it.
  void* stream = nullptr;
  /// Threads for the CPU back end. 0 takes OpenMP's default.
  int threads = 0;
  /// Runs the portable CUDA kernels on Hopper too.
  bool force_portable = false;
};

}  // namespace arcweld
