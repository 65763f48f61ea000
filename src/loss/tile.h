// What the losses' arithmetic is written against, so that one text serves every back end.
//
// A tile is the few columns of one row that a thread holds in fp32. It has `logits[i]`, `teacher[i]` if the loss has
// one, `size()`, `column(i)`, which rises with i, `may_hold(column)` and `kForm`. Past the row's end it holds banned
// tokens.
#pragma once

#include "core/lane_sum.h"
#include "softmax/math.h"

// Comes before a loop over a tile, with OpenMP's clauses. A GPU's tile is in registers, so its loops must be unrolled.
#define ARCWELD_PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __CUDACC__
#define ARCWELD_OVER_TILE(...) _Pragma("unroll")
#else
#define ARCWELD_OVER_TILE(...) ARCWELD_PRAGMA(omp simd __VA_ARGS__)
#endif

namespace arcweld::loss {

using softmax::Normalizer;
using softmax::ScoreMap;
using softmax::weighed;

// What a kernel is compiled to know of a call. Every form gives the bits that the first would.
//
// Hopper's kernel is bound by the fetching of instructions. Blocks at every stage share a multiprocessor's
// instruction cache, and a loop that jumps over other calls' code fills it with lines that never run.
enum class Form : std::uint8_t {
  kAny,
  kPlain,    // One softmax, with no cap and no `Extras`.
  kCapped,   // The same under a cap that `is_coarse`.
  kForward,  // A teacher's logits, whose probabilities weigh the terms...
  kReverse,  // ...or the student's do.
  kJsd,
};

// A CPU's tile is long, so it is summed in lanes, and its size is a multiple of their number. An OpenMP reduction would
// leave that number, and so the accuracy, to the compiler.
inline constexpr int kCpuLanes = 16;

#ifdef __CUDACC__
using TileSum = LaneSum<1>;
#else
using TileSum = LaneSum<kCpuLanes>;
#endif

// Calls `add(i, lane)` for each place in a tile, with the lane of a `TileSum` that it belongs to.
template <class Add>
ARCWELD_INLINE void sum_over_tile(int size, const Add& add) {
#ifdef __CUDACC__
#pragma unroll
  for (int i = 0; i < size; ++i) add(i, 0);
#else
  for (int first = 0; first < size; first += kCpuLanes) {
#pragma omp simd
    for (int lane = 0; lane < kCpuLanes; ++lane) add(first + lane, lane);
  }
#endif
}

// These two are for a column that the tile `may_hold`. On a GPU it may be another lane's, and then reads as -inf.
template <class Tile>
ARCWELD_INLINE float pick(const Tile& tile, int column) {
#ifdef __CUDACC__
  const int step = column - tile.column(0);
  float value = -kInfinity;
#pragma unroll
  for (int i = 0; i < tile.size(); ++i) value = tile.step(i) == step ? tile.logits[i] : value;
  return value;
#else
  return tile.logits[column - tile.column(0)];
#endif
}

template <class Tile>
ARCWELD_INLINE void put(Tile& tile, int column, float value) {
#ifdef __CUDACC__
  const int step = column - tile.column(0);
#pragma unroll
  for (int i = 0; i < tile.size(); ++i) tile.logits[i] = tile.step(i) == step ? value : tile.logits[i];
#else
  tile.logits[column - tile.column(0)] = value;
#endif
}

// The largest of `floor` and the values that aren't NaN.
ARCWELD_INLINE float tile_max(const float* values, int size, float floor) {
  float max = floor;
#ifdef __CUDA_ARCH__
  // In fours, so that few of them wait for each other.
#pragma unroll
  for (int i = 0; i < size; i += 4) {
    max = fmaxf(max, fmaxf(fmaxf(values[i], values[i + 1]), fmaxf(values[i + 2], values[i + 3])));
  }
#else
  ARCWELD_OVER_TILE(reduction(max : max))
  for (int i = 0; i < size; ++i) max = values[i] > max ? values[i] : max;
#endif
  return max;
}

}  // namespace arcweld::loss
