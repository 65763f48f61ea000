// The GEMMs that a mainloop takes: out[M, N] = a[M, K] * b[K, N], plain or grouped.
//
// A kernel is put together from one of these, a mainloop (sm90/, portable/), a scheduler (schedulers/scheduler.cuh) and
// an epilogue (epilogues/epilogue.cuh):
//
//     Mainloop::launch(stream, job_claims, problem, scheduler, epilogue);
#pragma once

#include "gemm/operands.h"

namespace arcweld::gemm {

// Reads outside a matrix give zeros, and writes outside it are dropped.
template <class T, Major kA, Major kB, class Out = T>
struct Gemm {
  using Element = T;
  using Result = Out;
  static constexpr Major kMajorA = kA;
  static constexpr Major kMajorB = kB;
  static constexpr bool kIsTransposed = false;

  Matrix<const T> a;
  Matrix<const T> b;
  Matrix<Out> out{};
  bool allows_tf32 = false;  // Whether it may round floats to TF32. A grouped GEMM never does.
};

// Each group's rows of `b` times the transpose of its weight in `a`. It is computed as its own transpose, with a
// group's rows as a tile's columns: wgmma's rows come only in 64s, but it can narrow its columns to fit a group.
template <class T, Major kWeight, class Weight = Stack<const T>, class Out = Ragged<T>>
struct MGroupedGemm {
  using Element = T;
  using Result = T;
  static constexpr Major kMajorA = kWeight;
  static constexpr Major kMajorB = Major::kK;
  static constexpr bool kIsTransposed = true;

  Weight a;
  Ragged<const T> b;
  Out out;
};

// Its tile costs as many columns as the group has rows, rounded up to this.
inline constexpr int kWidthGranule = 32;

template <class Problem>
inline constexpr bool kHasNarrowTiles = false;
template <class T, Major kWeight, class... Operands>
inline constexpr bool kHasNarrowTiles<MGroupedGemm<T, kWeight, Operands...>> = true;

// For each group, a^T * b over its rows, which are its K.
template <class T, class Rows = Ragged<const T>, bool kStoresTranspose = false>
struct KGroupedGemm {
  using Element = T;
  using Result = T;
  static constexpr Major kMajorA = Major::kMN;
  static constexpr Major kMajorB = Major::kMN;
  static constexpr bool kIsTransposed = kStoresTranspose;

  Rows a;
  Ragged<const T> b;
  Stack<T> out;
};

}  // namespace arcweld::gemm
