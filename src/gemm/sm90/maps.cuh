// How TMA reaches each kind of operand. A `Mapped` is made on the host and passed to the kernel, where `box` finds the
// box that starts at (row, col) of a group's matrix, as it is stored. Whatever lies outside that is out of bounds to
// TMA, which loads it as zeros and drops it from a store.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "cuda/tensor_map.cuh"
#include "gemm/operands.h"

namespace arcweld::gemm::sm90 {

template <class Operand>
struct Mapped;

struct OneMap {
  CUtensorMap map;

  ARCWELD_DEVICE void prefetch() const { gpu::prefetch_tensor_map(map); }
};

template <class T>
struct Mapped<Matrix<T>> : OneMap {
  static Mapped of(const Matrix<T>& matrix, int box_rows) { return {{gpu::make_tensor_map(matrix, box_rows)}}; }

  [[nodiscard]] ARCWELD_DEVICE gpu::GlobalBox<2> box(const Group& /*group*/, int row, int col) const {
    return {&map, {col, row}};
  }
};

template <class T>
struct Mapped<Stack<T>> : OneMap {
  static Mapped of(const Stack<T>& stack, int box_rows) {
    return {{gpu::make_tensor_map(stack.first, box_rows, gpu::OuterAxis{stack.count, stack.stride})}};
  }

  [[nodiscard]] ARCWELD_DEVICE gpu::GlobalBox<3> box(const Group& group, int row, int col) const {
    return {&map, {col, row, group.index}};
  }
};

// A map's bounds are fixed on the host, which doesn't know where a group ends. So the map's matrix is a window that can
// be slid to end at any row. A box is taken from the window that ends where its group does, and the rest of it
// hangs over the edge.
//
// One axis slides the window forward by rows. The other moves it back by its own height, with a stride that wraps
// around the 64-bit address space. Starting the map that far before the matrix won't do: a load faults if the map's own
// address isn't mapped, whatever the box.
template <class T>
struct Mapped<Ragged<T>> : OneMap {
  static constexpr int kWindowRows = 1 << 30;

  static Mapped of(const Ragged<T>& ragged, int box_rows) {
    constexpr int64_t kLap = (int64_t{1} << 34) / sizeof(T);  // `kWindowRows` of these make 2^64 bytes.
    const Matrix<T>& whole = ragged.whole;
    return {{gpu::make_tensor_map(whole.row_range(0, kWindowRows), box_rows,
                                  gpu::OuterAxis{kWindowRows + 1, kLap - whole.row_stride},
                                  gpu::OuterAxis{whole.rows + 1, whole.row_stride})}};
  }

  [[nodiscard]] ARCWELD_DEVICE gpu::GlobalBox<4> box(const Group& group, int row, int col) const {
    return {&map, {col, row < 0 ? kWindowRows : kWindowRows - group.rows() + row, kWindowRows, group.end}};
  }
};

// TMA has no part in it: see row_gather.cuh.
template <class T>
struct Mapped<Gathered<T>> : Gathered<T> {
  static Mapped of(const Gathered<T>& rows, int /*box_rows*/) { return {rows}; }

  ARCWELD_DEVICE static void prefetch() {}
};

template <class Operand>
struct Mapped<Interleaved<Operand>> {
  Mapped<Operand> sides[2];
  bool is_one;

  static Mapped of(const Interleaved<Operand>& both, int box_rows) {
    return {{Mapped<Operand>::of(both.sides[0], box_rows), Mapped<Operand>::of(both.sides[1], box_rows)}, both.is_one};
  }

  ARCWELD_DEVICE void prefetch() const {
    for (const Mapped<Operand>& side : sides) side.prefetch();
  }
};

// The box that starts at `mn` among the result's rows or columns, and at `other` in the other dimension.
template <bool kIsMNMajor, class Operand>
ARCWELD_DEVICE auto box_at(const Mapped<Operand>& mapped, const Group& group, int mn, int other) {
  return kIsMNMajor ? mapped.box(group, other, mn) : mapped.box(group, mn, other);
}

template <bool kIsMNMajor, class Operand>
ARCWELD_DEVICE auto box_at(const Mapped<Interleaved<Operand>>& mapped, const Group& group, int mn, int other) {
  using Both = Interleaved<Operand>;
  const int start = mapped.is_one ? mn : Both::strip_start_in_side(mn);
  return box_at<kIsMNMajor>(mapped.sides[Both::side_of(mn)], group, start, other);
}

template <class Problem>
struct TensorMaps {
  Mapped<decltype(Problem::a)> a;
  Mapped<decltype(Problem::b)> b;
  Mapped<decltype(Problem::out)> out;

  ARCWELD_DEVICE void prefetch_maps() const {
    a.prefetch();
    b.prefetch();
  }
};

}  // namespace arcweld::gemm::sm90
