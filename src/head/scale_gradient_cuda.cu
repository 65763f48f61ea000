#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"
#include "head/scale_gradient.h"
#include "softmax/math.h"

namespace arcweld::head {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;

// A block owns a row, and a thread every 128th run of `kSize` elements.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) scale_rows(const __grid_constant__ Scaling scaling) {
  gpu::await_previous_kernel();
  const int64_t row = gpu::block_index();
  const int64_t runs = scaling.width / kSize;
  const auto* unit = reinterpret_cast<const gpu::Pack<float, kSize>*>(scaling.unit) + row * runs;
  auto* gradient = static_cast<gpu::Pack<T, kSize>*>(scaling.gradient.data) + row * runs;
  const float upstream = *scaling.upstream.row<float>(row);
  for (int64_t first = gpu::thread_index(); first < runs; first += int64_t{kLoadsInFlight} * kThreads) {
    gpu::Pack<float, kSize> loaded[kLoadsInFlight];
#pragma unroll
    for (int64_t i = 0, at = first; i < kLoadsInFlight; ++i, at += kThreads) {
      if (at < runs) loaded[i] = unit[at];
    }
#pragma unroll
    for (int64_t i = 0, at = first; i < kLoadsInFlight; ++i, at += kThreads) {
      if (at >= runs) break;
      float scaled[kSize];
#pragma unroll
      for (int j = 0; j < kSize; ++j) scaled[j] = softmax::weighed(upstream, loaded[i][j]);
      gradient[at] = gpu::Pack<T, kSize>::rounded(scaled);
    }
  }
}

}  // namespace

void run_cuda(const Scaling& scaling, const Site& site) {
  constexpr int kSize = gpu::kVectorSize<float>;
  const bool in_vectors =
      scaling.width % kSize == 0 && is_aligned(scaling.unit, 16) && is_aligned(scaling.gradient.data, 16);
  gpu::with_float_type(scaling.gradient.dtype, [&]<class T>(T) {
    gpu::Stream(site).launch(in_vectors ? scale_rows<T, kSize> : scale_rows<T, 1>, {scaling.upstream.count, kThreads},
                             scaling);
  });
}

}  // namespace arcweld::head
