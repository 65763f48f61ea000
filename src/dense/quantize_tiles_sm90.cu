// Transposed copies in FP8 of matrices that lie in memory.
#include "dense/quantize_tiles.cuh"

namespace arcweld::dense {
namespace {

using namespace tiles;

// A memset would break the chain of PDL.
__global__ void __launch_bounds__(kThreads) clear_maxima_kernel(float* maxima, int count) {
  const int index = gpu::block_index() * kThreads + gpu::thread_index();
  gpu::await_previous_kernel_then_release();
  if (index < count) maxima[index] = 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads) maxima_kernel(const __grid_constant__ Slab slab) {
  __shared__ Maxima::Shared shared;
  const Place place(block_index_from_end(), slab.x.cols);
  gpu::await_previous_kernel();
  AnyPack packs[kPackSize];
  place.load<T>(slab.x, packs);

  Maxima maxima(shared);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    Floats values;
    packs[i].template widen<T>(values);
    maxima.add_row(i, values, factor_of(slab, place.row(i)));
  }
  maxima.raise(slab, place);
}

template <class T>
__global__ void __launch_bounds__(kThreads) quantize_tiles_kernel(const __grid_constant__ Slab slab) {
  __shared__ Lines lines;
  __shared__ __align__(16) float inverses[kThreads];
  __shared__ __align__(16) float factors[kTile];
  const Place place(gpu::block_index(), slab.x.cols);
  gpu::await_previous_kernel();
  const float factor = Place::has_row_line() ? factor_of(slab, place.line()) : 0;
  const LineMaximum maximum(slab, place);
  AnyPack packs[kPackSize];
  place.load<T>(slab.x, packs);
  if (Place::has_row_line()) factors[gpu::thread_index()] = factor;
  inverses[gpu::thread_index()] = maximum.inverse_scale(slab, place);
  __syncthreads();

  const Quantizer quantize(slab, place, inverses);
  Square square;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    Floats values;
    packs[i].template widen<T>(values);
    square[i] = quantize(i, values, factors[Place::own_row() + i]);
  }
  store_transposed(square, place, lines, slab.transposed.values);
}

template <class T>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Transpose problem) {
  __shared__ Lines lines;
  const Matrix<const void>& x = problem.x.matrix;
  const Place place(gpu::block_index(), x.cols);
  gpu::await_previous_kernel();
  Square square = {};
  if constexpr (sizeof(T) == 1) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (place.row(i) < x.rows && place.col() < x.cols)
        square[i] =
            *reinterpret_cast<const uint2*>(static_cast<const T*>(x.data) + place.row(i) * x.row_stride + place.col());
    }
  } else {
    __shared__ __align__(16) float inverses[kTile];
    AnyPack packs[kPackSize];
    place.load<T>(x, packs);
    if (Place::has_row_line())
      inverses[gpu::thread_index()] = place.line() < x.rows ? __frcp_rn(problem.scales[place.line()]) : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      Floats values;
      packs[i].template widen<T>(values);
      square[i] = to_e4m3(values, inverses[Place::own_row() + i]);
    }
  }
  store_transposed(square, place, lines, problem.out);
}

template <class T>
T* advanced(T* data, int offset) {
  return data == nullptr ? nullptr : data + offset;
}

}  // namespace

void tiles::clear_maxima(const gpu::Stream& stream, float* maxima, int count) {
  stream.launch(clear_maxima_kernel, {.blocks = ceil_div(count, kThreads), .threads = kThreads}, maxima, count);
}

void run_sm90(const Transpose& problem, const Site& site) {
  const gpu::Stream stream(site);
  const gpu::Grid grid = grid_over(problem.out.cols, problem.out.rows);
  if (problem.x.dtype == DType::kUInt8) return stream.launch(transpose_kernel<std::uint8_t>, grid, problem);
  gpu::with_float_type(problem.x.dtype, [&]<class T>(T) { stream.launch(transpose_kernel<T>, grid, problem); });
}

void run_sm90(const QuantizeColumns& problem, Arena& arena, const Site& site) {
  const auto& [transposed, scales] = problem.transposed;
  const bool has_upright = problem.upright.scales != nullptr;
  const int cols = transposed.rows;
  const int maxima_count = cols + (has_upright ? problem.rows : 0);
  auto* const maxima = arena.take<float>(maxima_count);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  clear_maxima(stream, maxima, maxima_count);
  std::vector<std::pair<Slab, DType>> slabs;
  int first = 0;
  for (const Source& block : problem.blocks) {
    const int rows = block.matrix.rows;
    const int padded = first + rows == problem.rows ? transposed.cols - first : rows;
    Slab slab{.x = block.matrix,
              .factors = advanced(problem.factors, first),
              .row_maxima = has_upright ? maxima + cols + first : nullptr,
              .col_maxima = maxima,
              .transposed = {transposed.col_range(first, padded), scales},
              .upright = {}};
    if (has_upright) slab.upright = {problem.upright.values.row_range(first, rows), problem.upright.scales + first};
    slabs.emplace_back(slab, block.dtype);
    first += rows;
  }
  // The first pass runs backwards, so that the second starts on what L2 still holds.
  for (auto each = slabs.rbegin(); each != slabs.rend(); ++each) {
    const Slab& slab = each->first;
    gpu::with_float_type(each->second,
                         [&]<class T>(T) { stream.launch(maxima_kernel<T>, grid_over(slab.x.rows, cols), slab); });
  }
  for (const auto& each : slabs) {
    const gpu::Grid grid = grid_over(each.first.transposed.values.cols, cols);
    gpu::with_float_type(each.second, [&]<class T>(T) { stream.launch(quantize_tiles_kernel<T>, grid, each.first); });
  }
}

}  // namespace arcweld::dense
