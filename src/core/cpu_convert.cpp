// Conversions between the float types and between layouts, on the calling thread.
#include <algorithm>
#include <type_traits>

#include <Eigen/Core>

#include "core/cpu.h"
#include "core/half.h"

namespace arcweld::cpu {
namespace {

// The side of the squares that a transposition turns in registers.
constexpr int kSide = 16;

template <class To, class From>
ARCWELD_INLINE To cast(From value) {
  if constexpr (std::is_same_v<From, To>) return value;
  return static_cast<To>(static_cast<float>(value));
}

// Strides that the compiler knows become vector loads and stores.
template <class From, class To>
ARCWELD_INLINE void convert_line(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t count) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = cast<To>(from[i * from_stride]);
}

template <class From, class To>
ARCWELD_INLINE void stream_line(const From* from, To* to, int64_t count) {
  constexpr int kStep = 64 / std::min(sizeof(From), sizeof(To));
  int64_t first = 0;
  for (; first + kStep <= count; first += kStep) {
    prefetch_ahead(from + first);
    prefetch_ahead(to + first);
#pragma omp simd
    for (int i = 0; i < kStep; ++i) to[first + i] = cast<To>(from[first + i]);
  }
  convert_line(from + first, 1, to + first, 1, count - first);
}

// Half vectors fill memory faster than the widest.
template <class T>
ARCWELD_INLINE void fill_line(T value, T* to, int64_t count) {
  constexpr int kLine = 64 / sizeof(T);
  int64_t first = 0;
  for (; first + kLine <= count; first += kLine) {
    prefetch_ahead(to + first);
#pragma omp simd simdlen(kLine / 2)
    for (int i = 0; i < kLine; ++i) to[first + i] = value;
  }
  std::fill(to + first, to + count, value);
}

template <class From, class To>
ARCWELD_VECTORIZED void convert_rows(const Plane& source, const Plane& target, int64_t rows, int64_t columns) {
  const auto from = source.as<From>();
  const auto to = target.as<To>();
  if (columns == 0) return;  // An empty tensor may have no address.
  for (int64_t row = 0; row < rows; ++row) {
    if (from.column_stride() == 1 && to.column_stride() == 1) {
      stream_line(from.at(row), to.at(row), columns);
    } else if (from.column_stride() == 0 && to.column_stride() == 1) {
      fill_line(cast<To>(*from.at(row)), to.at(row), columns);
    } else {
      convert_line(from.at(row), from.column_stride(), to.at(row), to.column_stride(), columns);
    }
  }
}

// From adjacent columns to adjacent rows, in whole squares.
template <class From, class To>
ARCWELD_VECTORIZED void transpose(const Plane& source, const Plane& target, int64_t rows, int64_t columns) {
  const auto from = source.as<From>();
  const auto to = target.as<To>();
  for (int64_t column = 0; column < columns; column += kSide) {
    for (int64_t row = 0; row < rows; row += kSide) {
      From square[kSide][kSide];
      From turned[kSide][kSide];
      for (int i = 0; i < kSide; ++i) std::copy_n(from.at(row, column + i), kSide, square[i]);
#pragma omp simd
      for (int i = 0; i < kSide; ++i) {
#pragma GCC unroll kSide
        for (int j = 0; j < kSide; ++j) turned[j][i] = square[i][j];
      }
      for (int i = 0; i < kSide; ++i) convert_line(turned[i], 1, to.at(row + i, column), 1, kSide);
    }
  }
}

// Calls `visit` with a value of each type. Integers stand for two types that are the same.
template <class Visit>
void with_types(DType from, DType to, const Visit& visit) {
  using Eigen::bfloat16;
  using enum DType;
  if (from == to) return from == kFloat32 ? visit(uint32_t{}, uint32_t{}) : visit(std::uint16_t{}, std::uint16_t{});
  if (to == kFloat32) return from == kBFloat16 ? visit(bfloat16{}, float{}) : visit(Half{}, float{});
  if (from == kFloat32) return to == kBFloat16 ? visit(float{}, bfloat16{}) : visit(float{}, Half{});
  return from == kBFloat16 ? visit(bfloat16{}, Half{}) : visit(Half{}, bfloat16{});
}

void convert_by_rows(const Plane& from, const Plane& to, int64_t rows, int64_t columns) {
  with_types(from.dtype, to.dtype,
             [&]<class From, class To>(From, To) { convert_rows<From, To>(from, to, rows, columns); });
}

// Lines too short for vectors would cost more to start than to run.
void convert_by_lines(const Plane& from, const Plane& to, int64_t rows, int64_t columns) {
  if (columns >= std::min<int64_t>(rows, kSide / 2)) return convert_by_rows(from, to, rows, columns);
  // NOLINTNEXTLINE(readability-suspicious-call-argument): transposed, so swapped.
  convert_by_rows(from.transposed(), to.transposed(), columns, rows);
}

}  // namespace

void convert(const Plane& from, const Plane& to, int64_t rows, int64_t columns) {
  const bool is_transposition = from.strides[0] == 1 && from.column_stride() > 1 && to.column_stride() == 1;
  if (!is_transposition) return convert_by_lines(from, to, rows, columns);
  const int64_t whole_rows = rows / kSide * kSide;
  const int64_t whole_columns = columns / kSide * kSide;
  with_types(from.dtype, to.dtype,
             [&]<class From, class To>(From, To) { transpose<From, To>(from, to, whole_rows, whole_columns); });
  convert_by_lines(from.from(whole_rows, 0), to.from(whole_rows, 0), rows - whole_rows, whole_columns);
  convert_by_lines(from.from(0, whole_columns), to.from(0, whole_columns), rows, columns - whole_columns);
}

void load_row(const Rows& rows, int64_t index, float* out) {
  convert_by_rows(plane_of(rows, index), floats(out), 1, rows.width);
}

void store_floats(const float* values, int64_t count, void* tensor, DType dtype, int64_t first) {
  convert_by_rows(floats(values), Plane(tensor, dtype, {0, 1}).from(0, first), 1, count);
}

}  // namespace arcweld::cpu
