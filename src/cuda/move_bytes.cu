// The trivial kernel that the benchmark takes as the floor of any op that moves the same bytes.
#include <algorithm>

#include "arcweld/detail/binding.h"
#include "core/checks.h"
#include "cuda/runtime.cuh"
#include "cuda/thread.cuh"

namespace arcweld::gpu {
namespace {

constexpr int kThreads = 256;

// Written by almost no thread. It keeps the compiler from dropping loads that have no other use.
__device__ uint32_t sink;

// Piece i of the destination becomes piece i of the source, or a pattern where the source has ended.
template <class Piece, int kPieces>
ARCWELD_DEVICE void move_pieces(const Piece* source, int64_t source_count, Piece* destination,
                                int64_t destination_count, int64_t first) {
  Piece pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int64_t at = first + int64_t{i} * kThreads;
    pieces[i] = at < source_count ? source[at] : Piece{1};
  }
  uint32_t digest = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int64_t at = first + int64_t{i} * kThreads;
    if (at < destination_count) destination[at] = pieces[i];
    if constexpr (sizeof(Piece) == 1) {
      digest ^= pieces[i] * 0x01010101U;
    } else {
      digest ^= pieces[i].x ^ pieces[i].y ^ pieces[i].z ^ pieces[i].w;
    }
  }
  if (digest == 0xA5A5A5A5U) sink = digest;
}

// Each thread owns `kPieces` pieces of 16 bytes. Ragged ends have a last block of their own, or they would add a second
// memory latency to the time.
template <int kPieces>
__global__ void __launch_bounds__(kThreads) move_bytes_kernel(const unsigned char* source, int64_t source_bytes,
                                                              unsigned char* destination, int64_t destination_bytes) {
  await_previous_kernel();
  if (((source_bytes | destination_bytes) & 15) != 0 && block_index() == block_count() - 1) {
    move_pieces<unsigned char, 1>(source + (source_bytes & ~15), source_bytes & 15,
                                  destination + (destination_bytes & ~15), destination_bytes & 15, thread_index());
    return;
  }
  move_pieces<uint4, kPieces>(reinterpret_cast<const uint4*>(source), source_bytes >> 4,
                              reinterpret_cast<uint4*>(destination), destination_bytes >> 4,
                              int64_t{block_index()} * kThreads * kPieces + thread_index());
}

__global__ void empty_kernel() { await_previous_kernel(); }

}  // namespace
}  // namespace arcweld::gpu

void arcweld::detail::move_bytes(const TensorView& source, const MutableTensorView& destination, bool dependent_launch,
                                 const Context& context) {
  Checks check("move_bytes");
  check.tensor("source", source).dtype({DType::kUInt8}).contiguous().aligned(16);
  check.tensor("destination", destination).dtype({DType::kUInt8}).contiguous().aligned(16);
  const Site site = Site::of(source.device(), context);
  if (site.is_cpu()) check.fail("source must be on a GPU, but is on cpu");

  // A large read needs several loads in flight in each thread. All else does best spread over as many as possible.
  constexpr int kDeepPieces = 4;
  const bool is_deep = source.numel() > 4 * kMiB && source.numel() > 2 * destination.numel();
  const int64_t block_bytes = int64_t{gpu::kThreads} * 16 * (is_deep ? kDeepPieces : 1);
  const bool is_ragged = source.numel() % 16 != 0 || destination.numel() % 16 != 0;
  const int64_t blocks = ceil_div(std::max(source.numel(), destination.numel()), block_bytes) + (is_ragged ? 1 : 0);
  const gpu::Stream stream(dependent_launch ? site : site.portable());
  if (blocks == 0) return stream.launch(gpu::empty_kernel, {1, gpu::kWarpSize});
  stream.launch(is_deep ? gpu::move_bytes_kernel<kDeepPieces> : gpu::move_bytes_kernel<1>, {blocks, gpu::kThreads},
                static_cast<const unsigned char*>(source.data()), source.numel(),
                static_cast<unsigned char*>(destination.mutable_data()), destination.numel());
}
