// The vocabulary of a matrix product on the GPU. A product kernel is put together from three parts:
//
// - A mainloop (sm90_mainloop.cuh, sm90_streaming_loop.cuh, sm90_float_loop.cuh, portable_mainloop.cuh) moves operands
//   and sums one tile into a Accumulator.
// - A scheduler (dense_scheduler.cuh and its neighbours) numbers the jobs, which workers take in order. It has
//     most_jobs()                                         on the host, a bound on their number
//     resolve()                                           on the device, reads the sizes and gives an object with
//                                                         count() and for_each_tile(job, visit)
// - An epilogue (epilogues.cuh, and each op's own) does something with the sums. It has
//     Carry                                               what a thread keeps from one tile of a chain to the next
//     void operator()(tile, fragment, carry) const        called by whole warps
//     kStoresTile                                         whether the fragment then goes, rounded, to Problem::out
#pragma once

#include <cstdint>

#include "cuda/thread.cuh"
#include "gemm/operands.h"

namespace arcweld::gemm {

// Which of an operand's dimensions is contiguous.
enum class Major : std::uint8_t {
  kK,   // The summed one: stored as [rows of the result, depth] for A, and [columns of the result, depth] for B.
  kMN,  // The other: stored as the transpose of those.
};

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
  bool allows_tf32 = false;  // Whether floats may be rounded to TF32. The other kinds of product never are.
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

// A transposed tile costs as many columns as its group has rows, rounded up to this.
inline constexpr int kWidthGranule = 32;

// For each group, the sum over its rows of the outer product of `a`'s row and `b`'s.
template <class T>
struct KGroupedGemm {
  using Element = T;
  using Result = T;
  static constexpr Major kMajorA = Major::kMN;
  static constexpr Major kMajorB = Major::kMN;
  static constexpr bool kIsTransposed = false;

  Ragged<const T> a;
  Ragged<const T> b;
  Stack<T> out;
};

// A size that only the device may know. Operands hold zeros from a device-side depth up to the next multiple of
// kGranuleK, or end there.
struct Extent {
  int bound;
  const int* on_device = nullptr;

  [[nodiscard]] ARCWELD_DEVICE int get() const { return on_device == nullptr ? bound : *on_device; }
};

inline constexpr int kGranuleK = 64;
inline constexpr int kLiveGranule = 64;

struct Tile {
  int row;
  int col;
  int row_end;  // Of a dense product. From the next multiple of kLiveGranule on, the sums may be anything.
  int col_end;  // Likewise, if its B is outer-major.
  int k_size;
  int k_start;  // Where the sum starts. 0 if it is empty.
  // A chain is a run of tiles along a row that one thread sees in order, so that it can reduce them in registers.
  int chain;
  bool opens_chain;
  bool closes_chain;
  bool keeps_turn;  // Whether the next tile is of the same chain, in a loop that interleaves them.
  bool is_folded;   // Whether it is one block's alone, and not a cluster's.
  Group group;      // The others count from the start of its parts.
};

struct NoCarry {};

// One thread's share of the 64 * kStrips by kCols sums that a warpgroup owns. wgmma and mma.sync agree on it: four
// neighbouring lanes share a row, and each has two of every eight columns.
template <int kStripCount, int kColCount>
struct Accumulator {
  static constexpr int kStrips = kStripCount;
  static constexpr int kCols = kColCount;
  static constexpr int kStripRows = 64;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kOwnRows = 2 * kStrips;
  static constexpr int kOwnCols = kCols / kLanesPerRow;

  float strips[kStrips][2 * kOwnCols];

  // The thread's r-th row and c-th column.
  ARCWELD_DEVICE float& at(int r, int c) { return strips[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }

  // Where those lie in the tile.
  ARCWELD_DEVICE static int row(int r) {
    return gpu::warp_index_in_group() * 16 + gpu::lane_index() / kLanesPerRow + r / 2 * kStripRows + r % 2 * 8;
  }
  ARCWELD_DEVICE static int col(int c) { return first_col() + col_step(c); }
  ARCWELD_DEVICE static int first_col() { return gpu::lane_index() % kLanesPerRow * 2; }
  ARCWELD_DEVICE static constexpr int col_step(int c) { return c / 2 * 8 + c % 2; }

  // For a column that is known only at run time, by its distance from `first_col()`. Registers have no index, so `pick`
  // and `put` go through the whole row.
  ARCWELD_DEVICE static bool has_step(int step) { return step >= 0 && step < kCols && step % 8 < 2; }
  ARCWELD_DEVICE float pick(int r, int step) {
    float value = 0;
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) value = step == col_step(c) ? at(r, c) : value;
    return value;
  }
  ARCWELD_DEVICE void put(int r, int step, float value) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) at(r, c) = step == col_step(c) ? value : at(r, c);
  }

  // Replaces each sum by `update(sum, r, c)`.
  template <class Update>
  ARCWELD_DEVICE void transform(const Update& update) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) at(r, c) = update(at(r, c), r, c);
    }
  }

  ARCWELD_DEVICE void clear() {
    transform([](float /*sum*/, int /*r*/, int /*c*/) { return 0.0F; });
  }
};

}  // namespace arcweld::gemm
