// The parts of the kernels that make transposed copies in FP8, and the maxima that those need first.
//
// A block owns a square tile, and a thread eight rows of one pack, which it transposes in its registers. Each thread is
// also in charge of the maximum or the scale of one line: a row in the block's first half, and a column in its second.
#pragma once

#include "dense/e4m3.cuh"

namespace arcweld::dense::tiles {

using gemm::kPackSize;

inline constexpr int kTile = 128;
inline constexpr int kPacks = kTile / kPackSize;
inline constexpr int kThreads = kPacks * kPacks;
static_assert(kThreads == 2 * kTile);

using Square = uint2[kPackSize];
using Lines = uint2[kTile][kPacks];  // A tile's bytes.

// A part of the matrix that is quantised, with its share of the results.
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

  // The square's rows from this one on lie outside the matrix.
  template <class Stored>
  [[nodiscard]] ARCWELD_DEVICE int live_rows(const Matrix<Stored>& x) const {
    return col() < x.cols ? x.rows - row(0) : 0;
  }

  // From the square's corner on.
  template <class T, class Stored>
  [[nodiscard]] ARCWELD_DEVICE gemm::ColumnView<T> view(const Matrix<Stored>& x) const {
    T* const first = static_cast<T*>(x.data) + row(0) * x.row_stride + col();
    return {reinterpret_cast<decltype(gemm::ColumnView<T>::first)>(first),
            static_cast<uint32_t>(x.row_stride * sizeof(T)), true};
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
ARCWELD_DEVICE void store_transposed(const Square& square, const Place& place, Lines& lines,
                                     const Matrix<std::uint8_t>& out) {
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

// Raises a slab's maxima, which start as zeros. The order of that doesn't change a bit.
class Maxima {
 public:
  static constexpr int kPadding = 4;  // Against bank conflicts.
  struct alignas(16) Shared {
    float partial[kPacks][kThreads + kPadding];
  };

  ARCWELD_DEVICE explicit Maxima(Shared& shared) : shared_(shared) {}

  ARCWELD_DEVICE void add_row(int i, const Floats& values, float factor) {
    float of_row = 0;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) {
      of_row = max_magnitude(of_row, values[j]);
      of_cols_[j] = max_magnitude(of_cols_[j], values[j] * factor);
    }
    shared_.partial[Place::own_col() / kPackSize][Place::own_row() + i] = of_row;
  }

  // For the whole block.
  ARCWELD_DEVICE void raise(const Slab& slab, const Place& place) {
#pragma unroll
    for (int j = 0; j < kPackSize; ++j)
      shared_.partial[Place::own_row() / kPackSize][kTile + Place::own_col() + j] = of_cols_[j];
    __syncthreads();

    float* const maxima = Place::has_row_line() ? slab.row_maxima : slab.col_maxima;
    float largest = 0;
#pragma unroll
    for (const auto& each : shared_.partial) largest = max_magnitude(largest, each[gpu::thread_index()]);
    if (maxima != nullptr && place.line() < (Place::has_row_line() ? slab.x.rows : slab.x.cols))
      atomicMax(reinterpret_cast<unsigned*>(maxima + place.line()), __float_as_uint(largest));
  }

 private:
  Shared& shared_;
  Floats of_cols_ = {};
};

// The maximum of the thread's line. It is read ahead of the tile, so that it doesn't queue behind that.
class LineMaximum {
 public:
  ARCWELD_DEVICE LineMaximum(const Slab& slab, const Place& place) {
    const float* const maxima = Place::has_row_line() ? slab.row_maxima : slab.col_maxima;
    is_live_ = maxima != nullptr && place.line() < (Place::has_row_line() ? slab.x.rows : slab.x.cols);
    if (is_live_) largest_ = maxima[place.line()];
  }

  // The reciprocal of its scale. The first tile along a line also stores that scale.
  [[nodiscard]] ARCWELD_DEVICE float inverse_scale(const Slab& slab, const Place& place) const {
    if (!is_live_) return 0;
    const bool is_row = Place::has_row_line();
    const float scale = scale_for(largest_);
    if ((is_row ? place.tile_col : place.tile_row) == 0)
      (is_row ? slab.upright.scales : slab.transposed.scales)[place.line()] = scale;
    return __frcp_rn(scale);
  }

 private:
  bool is_live_;
  float largest_ = 0;
};

// Quantises the rows of a thread's square. `inverses` is by line.
class Quantizer {
 public:
  ARCWELD_DEVICE Quantizer(const Slab& slab, const Place& place, const float (&inverses)[kThreads])
      : upright_(place.view<std::uint8_t>(slab.upright.values)),
        live_rows_(place.live_rows(slab.upright.values)),
        inverses_(inverses) {}

  // Stores the row upright, and returns it as the transpose has it.
  ARCWELD_DEVICE uint2 operator()(int i, Floats& values, float factor) const {
    const uint2 upright = to_e4m3(values, inverses_[Place::own_row() + i]);
    if (i < live_rows_) upright_.store(i, upright);
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) values[j] = values[j] * factor * inverses_[kTile + Place::own_col() + j];
    return to_e4m3(values, 1);
  }

 private:
  gemm::ColumnView<std::uint8_t> upright_;
  int live_rows_;
  const float (&inverses_)[kThreads];
};

inline gpu::Grid grid_over(int rows, int cols) {
  return {.blocks = int64_t{ceil_div(rows, kTile)} * ceil_div(cols, kTile), .threads = kThreads};
}

void clear_maxima(const gpu::Stream& stream, float* maxima, int count);

}  // namespace arcweld::dense::tiles
