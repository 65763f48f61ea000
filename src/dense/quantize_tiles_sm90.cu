// Transposed copies in FP8, and the maxima that they need first.
//
// A block owns a square tile, and a thread eight rows of one pack, which it transposes in its registers. Each thread is
// also in charge of the maximum or the scale of one line: a row in the block's first half, and a column in its second.
#include "dense/e4m3.cuh"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;

constexpr int kTile = 128;
constexpr int kPacks = kTile / kPackSize;
constexpr int kThreads = kPacks * kPacks;
static_assert(kThreads == 2 * kTile);

using Square = uint2[kPackSize];

// One of the blocks of a `QuantizeColumns`.
struct Slab {
  Matrix<const void> x;
  const float* factors;
  float* row_maxima;  // Null without `upright`.
  float* col_maxima;
  Quantized transposed;
  Quantized upright;
};

struct Place {
  ARCWELD_DEVICE Place(int tile, int cols)
      : tile_row(tile / ceil_div(cols, int{kTile}) * kTile), tile_col(tile % ceil_div(cols, int{kTile}) * kTile) {}

  // Of the thread's square, in the tile.
  ARCWELD_DEVICE static int own_row() { return gpu::thread_index() / kPacks * kPackSize; }
  ARCWELD_DEVICE static int own_col() { return gpu::thread_index() % kPacks * kPackSize; }
  ARCWELD_DEVICE static bool has_row_line() { return gpu::thread_index() < kTile; }

  [[nodiscard]] ARCWELD_DEVICE int row(int i) const { return tile_row + own_row() + i; }
  [[nodiscard]] ARCWELD_DEVICE int col() const { return tile_col + own_col(); }
  [[nodiscard]] ARCWELD_DEVICE int line() const {
    return (has_row_line() ? tile_row : tile_col) + gpu::thread_index() % kTile;
  }

  template <class T>
  ARCWELD_DEVICE void load(const Matrix<const void>& x, AnyPack (&packs)[kPackSize]) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) packs[i] = load_pack<T>(x, row(i), col());
  }

  int tile_row;
  int tile_col;
};

ARCWELD_DEVICE float factor_of(const Slab& slab, int row) {
  return slab.factors != nullptr && row < slab.x.rows ? slab.factors[row] : 1;
}

// Byte `index` of each of four words.
ARCWELD_DEVICE uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, unsigned index) {
  const unsigned selector = 0x40 + 0x11 * index;
  return __byte_perm(__byte_perm(a, b, selector), __byte_perm(c, d, selector), 0x5410);
}

// For the whole block. The squares meet in shared memory, so that half a warp stores 128 adjacent bytes.
ARCWELD_DEVICE void store_transposed(const Square& square, const Place& place, const Matrix<std::uint8_t>& out) {
  __shared__ uint2 lines[kTile][kPacks];
  const auto at = [&](int col, int row) -> uint2& { return lines[col][row / kPackSize ^ col / kPackSize]; };
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) {
    const auto word = [&](int i) { return j < 4 ? square[i].x : square[i].y; };
    at(Place::own_col() + j, Place::own_row()) = {gather_bytes(word(0), word(1), word(2), word(3), j % 4),
                                                  gather_bytes(word(4), word(5), word(6), word(7), j % 4)};
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) {
    const int col = Place::own_row() + j;
    store_pack(out, place.tile_col + col, place.tile_row + Place::own_col(), at(col, Place::own_col()));
  }
}

// Raises the maxima, which start as zeros. The order of that doesn't change a bit.
template <class T>
__global__ void __launch_bounds__(kThreads) maxima_kernel(const __grid_constant__ Slab slab) {
  constexpr int kPadding = 4;  // Against bank conflicts.
  __shared__ __align__(16) float partial[kPacks][kThreads + kPadding];
  const Place place(block_index_from_end(), slab.x.cols);
  gpu::await_previous_kernel();
  AnyPack packs[kPackSize];
  place.load<T>(slab.x, packs);

  Floats of_cols = {};
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const float factor = factor_of(slab, place.row(i));
    Floats values;
    packs[i].template widen<T>(values);
    float of_row = 0;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) {
      of_row = max_magnitude(of_row, values[j]);
      of_cols[j] = max_magnitude(of_cols[j], values[j] * factor);
    }
    partial[Place::own_col() / kPackSize][Place::own_row() + i] = of_row;
  }
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) partial[Place::own_row() / kPackSize][kTile + Place::own_col() + j] = of_cols[j];
  __syncthreads();

  float* const maxima = Place::has_row_line() ? slab.row_maxima : slab.col_maxima;
  if (maxima == nullptr || place.line() >= (Place::has_row_line() ? slab.x.rows : slab.x.cols)) return;
  float largest = 0;
#pragma unroll
  for (const auto& each : partial) largest = max_magnitude(largest, each[gpu::thread_index()]);
  atomicMax(reinterpret_cast<unsigned*>(maxima + place.line()), __float_as_uint(largest));
}

// The reciprocal of the scale of the thread's line. The first tile along a line also stores that scale.
ARCWELD_DEVICE float inverse_scale_of_line(const Slab& slab, const Place& place) {
  const bool is_row = Place::has_row_line();
  const float* const maxima = is_row ? slab.row_maxima : slab.col_maxima;
  if (maxima == nullptr || place.line() >= (is_row ? slab.x.rows : slab.x.cols)) return 0;
  const float scale = scale_for(maxima[place.line()]);
  if ((is_row ? place.tile_col : place.tile_row) == 0)
    (is_row ? slab.upright.scales : slab.transposed.scales)[place.line()] = scale;
  return __frcp_rn(scale);
}

template <class T>
__global__ void __launch_bounds__(kThreads) quantize_tiles_kernel(const __grid_constant__ Slab slab) {
  __shared__ __align__(16) float inverses[kThreads];
  __shared__ __align__(16) float factors[kTile];
  const Place place(gpu::block_index(), slab.x.cols);
  gpu::await_previous_kernel();
  AnyPack packs[kPackSize];
  place.load<T>(slab.x, packs);
  if (Place::has_row_line()) factors[gpu::thread_index()] = factor_of(slab, place.line());
  inverses[gpu::thread_index()] = inverse_scale_of_line(slab, place);
  __syncthreads();

  Square square;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    Floats values;
    packs[i].template widen<T>(values);
    if (slab.row_maxima != nullptr)
      store_pack(slab.upright.values, place.row(i), place.col(), to_e4m3(values, inverses[Place::own_row() + i]));
#pragma unroll
    for (int j = 0; j < kPackSize; ++j)
      values[j] = values[j] * factors[Place::own_row() + i] * inverses[kTile + Place::own_col() + j];
    square[i] = to_e4m3(values, 1);
  }
  store_transposed(square, place, slab.transposed.values);
}

template <class T>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Transpose problem) {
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
  store_transposed(square, place, problem.out);
}

gpu::Grid grid_over(int rows, int cols) {
  return {.blocks = int64_t{ceil_div(rows, kTile)} * ceil_div(cols, kTile), .threads = kThreads};
}

template <class T>
T* advanced(T* data, int offset) {
  return data == nullptr ? nullptr : data + offset;
}

}  // namespace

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
  stream.zero(maxima, maxima_count * sizeof(float));
  const auto for_each_slab = [&](const auto& launch) {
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
      gpu::with_float_type(block.dtype, [&](auto zero) { launch(zero, slab); });
      first += rows;
    }
  };
  for_each_slab(
      [&]<class T>(T, const Slab& slab) { stream.launch(maxima_kernel<T>, grid_over(slab.x.rows, cols), slab); });
  for_each_slab([&]<class T>(T, const Slab& slab) {
    stream.launch(quantize_tiles_kernel<T>, grid_over(slab.transposed.values.cols, cols), slab);
  });
}

}  // namespace arcweld::dense
