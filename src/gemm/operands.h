// What a GEMM's operands and result may be. A grouped GEMM has several matrices in each, and a tile works on the one
// that `of_group` gives.
#pragma once

#include <cstdint>

#include "core/matrix.h"

namespace arcweld::gemm {

// Which of an operand's dimensions is contiguous.
enum class Major : std::uint8_t {
  kK,   // A is stored as [M, K], and B as [N, K].
  kMN,  // A is stored as [K, M], and B as [K, N].
};

struct Group {
  int index;
  int begin;  // Its rows.
  int end;

  [[nodiscard]] ARCWELD_INLINE int rows() const { return end - begin; }
};

// A matrix of one shape for each group.
template <class T>
struct Stack {
  Matrix<T> first;
  int count;
  int64_t stride;
};

// One matrix, of which each group has some rows. The others' are outside it: never read, and never written.
template <class T>
struct Ragged {
  Matrix<T> whole;
};

// A `Ragged` matrix whose row r is row `sources[r]` of `whole`, or zeros if there is no such row. For the A of a
// `KGroupedGemm` on Hopper, with a stride under 4 GiB.
template <class T>
struct Gathered {
  Matrix<T> whole;
  const int* sources;
};

template <class Operand>
inline constexpr bool kIsGathered = false;
template <class T>
inline constexpr bool kIsGathered<Gathered<T>> = true;

inline constexpr int kInterleavedRows = 64;

// Two of one shape, which take turns in strips of that many of the result's rows. For Hopper's mainloop.
template <class Operand>
struct Interleaved {
  Operand sides[2];
  bool is_one = false;  // Whether both are one matrix of twice the rows, whose strips keep their places.

  static int rows_for(int side_rows) { return 2 * round_up(side_rows, kInterleavedRows); }
  ARCWELD_INLINE static int side_of(int row) { return row / kInterleavedRows % 2; }
  ARCWELD_INLINE static int strip_start_in_side(int row) { return row / (2 * kInterleavedRows) * kInterleavedRows; }
};

template <class Operand>
inline constexpr bool kIsInterleaved = false;
template <class Operand>
inline constexpr bool kIsInterleaved<Interleaved<Operand>> = true;

template <class T>
ARCWELD_INLINE const Matrix<T>& of_group(const Matrix<T>& matrix, const Group& /*group*/) {
  return matrix;  // NOLINT(bugprone-return-const-ref-from-parameter): operands outlive their tiles.
}

template <class T>
ARCWELD_INLINE Matrix<T> of_group(const Stack<T>& stack, const Group& group) {
  Matrix<T> matrix = stack.first;
  matrix.data += group.index * stack.stride;
  return matrix;
}

template <class T>
ARCWELD_INLINE Matrix<T> of_group(const Ragged<T>& ragged, const Group& group) {
  return ragged.whole.row_range(group.begin, group.rows());
}

}  // namespace arcweld::gemm
