// Packs adapters. A thread owns one pack of the packed `a` or, after all of those, of the packed `b`.
#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"
#include "dense/problems.h"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;

constexpr int kThreads = 256;

ARCWELD_INLINE int64_t pack_count(const Matrix<void>& matrix) { return int64_t{matrix.rows} * matrix.cols / kPackSize; }

ARCWELD_DEVICE bool is_within(int index, int count) { return index >= 0 && index < count; }

template <class T>
__global__ void __launch_bounds__(kThreads) pack_adapters_kernel(const __grid_constant__ Adapters problem) {
  int64_t index = int64_t{gpu::block_index()} * kThreads + gpu::thread_index();
  const bool is_b = index >= pack_count(problem.a);
  if (is_b) index -= pack_count(problem.a);
  const Matrix<void>& packed = is_b ? problem.b : problem.a;
  gpu::await_previous_kernel();
  if (index >= pack_count(packed)) return;

  const int row = static_cast<int>(index * kPackSize / packed.cols);
  const int first_col = static_cast<int>(index * kPackSize % packed.cols);
  float values[kPackSize] = {};
#pragma unroll 1
  for (const Adapters::Block& block : problem.blocks) {
    const AnyStrided<2>& source = is_b ? block.b : block.a;
    const int own_row = row - (is_b ? block.first_row : block.first_rank);
    if (!is_within(own_row, is_b ? block.rows : block.rank)) continue;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const int own_col = first_col + i - (is_b ? block.first_rank : 0);
      if (is_b && !is_within(own_col, block.rank)) continue;
      values[i] =
          gpu::load_float(source.data, source.dtype, source.offset(own_row, own_col)) * (is_b ? block.scale : 1);
    }
  }
  static_cast<gpu::Pack<T, kPackSize>*>(packed.data)[index] = gpu::Pack<T, kPackSize>::rounded(values);
}

}  // namespace

void run_sm90(const Adapters& problem, const Site& site) {
  const gpu::Stream stream(site);
  const gpu::Grid grid{.blocks = ceil_div(pack_count(problem.a) + pack_count(problem.b), kThreads),
                       .threads = kThreads};
  gpu::with_16_bit_type(problem.dtype, [&]<class T>(T) { stream.launch(pack_adapters_kernel<T>, grid, problem); });
}

}  // namespace arcweld::dense
