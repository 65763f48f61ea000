// A block's part of one head's state, held in registers: all of its keys, for some of its values.
//
// Keys come in runs of four. A sum over the keys is a chain of FMAs within each run, and then a binary tree over the
// runs, from the highest bit of a run's number to the lowest. The high bits lie within a thread, the middle ones
// within a warp and the low ones across warps. So every tiling adds in the same order, and gives the same bits.
#pragma once

#include "cuda/floats.cuh"
#include "decode/gated_delta.h"

namespace arcweld::delta {

inline constexpr int kRunSize = 4;

// Which of a state's dimensions can be moved in aligned vectors.
enum class Access : std::uint8_t { kAlongKeys, kAlongValues, kStrided };

struct Tiling {
  Access access;
  int keys;         // K, rounded up.
  int key_lanes;    // A warp's lanes that share a value.
  int key_warps;    // The warps that share a value.
  int own_values;   // Adjacent values in a thread.
  int value_warps;  // The warps that share a key.

  [[nodiscard]] constexpr int value_lanes() const { return gpu::kWarpSize / key_lanes; }
  [[nodiscard]] constexpr int values() const { return own_values * value_lanes() * value_warps; }
  [[nodiscard]] constexpr int threads() const { return gpu::kWarpSize * key_warps * value_warps; }
};

template <int kCount>
ARCWELD_DEVICE float sum_as_tree(float (&terms)[kCount]) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
  }
  return terms[0];
}

template <class State, Tiling kTiling>
class Tile {
 public:
  static constexpr int kOwnValues = kTiling.own_values;
  // One number for each of the thread's values.
  using Column = gpu::Vector<float, kOwnValues>;
  // Where the warps that share a value meet, in shared memory.
  using Partials = Column[kTiling.key_warps][kTiling.values() / kOwnValues];

  // `warp` counts the tile's own warps.
  ARCWELD_DEVICE Tile(const Problem& problem, unsigned warp, int first_value) : key_warp_(warp % kTiling.key_warps) {
    const unsigned lane = gpu::lane_index();
    const unsigned value_lane = kIsAlongKeys ? lane / kTiling.key_lanes : lane % kTiling.value_lanes();
    key_lane_ = kIsAlongKeys ? lane % kTiling.key_lanes : lane / kTiling.value_lanes();
    column_ = warp / kTiling.key_warps * kTiling.value_lanes() + value_lane;
    keys_left_ = problem.key_size - first_key();
    values_left_ = problem.value_size - first_value - value_in_tile();
  }

  [[nodiscard]] ARCWELD_DEVICE int first_key() const { return kRunSize * (key_lane_ * kTiling.key_warps + key_warp_); }
  [[nodiscard]] ARCWELD_DEVICE int value_in_tile() const { return column_ * kOwnValues; }

  // `corner` is the thread's first element. What isn't loaded is 0.
  ARCWELD_DEVICE void load(const State* corner, const States& states, bool exists) {
    Piece pieces[kPieces] = {};
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (exists && has_piece(p)) pieces[p] = *reinterpret_cast<const Piece*>(corner + piece_offset(p, states));
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) elements_[i] = pieces[i / kPieceSize].values[i % kPieceSize];
  }

  ARCWELD_DEVICE void store(State* corner, const States& states) const {
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      Piece piece;
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) piece.values[i] = State(elements_[p * kPieceSize + i]);
      if (has_piece(p)) store_piece(corner + piece_offset(p, states), piece);
    }
  }

  // What a store and a load would do.
  ARCWELD_DEVICE void round() {
#pragma unroll
    for (int i = 0; i < kElements; ++i) elements_[i] = State(elements_[i]);
  }

  // S^T x. All of the tile's threads call it together, with `partials` that none of them is still reading.
  [[nodiscard]] ARCWELD_DEVICE Column project(const float* x, Partials& partials) const {
    Column sums = project_in_warp(x);
    if constexpr (kTiling.key_warps > 1) {
      if (key_lane_ == 0) partials[key_warp_][column_] = sums;
      gpu::named_sync<kTiling.threads()>(kTileBarrier);
#pragma unroll
      for (int j = 0; j < kOwnValues; ++j) {
        float terms[kTiling.key_warps];
#pragma unroll
        for (int warp = 0; warp < kTiling.key_warps; ++warp) terms[warp] = partials[warp][column_].values[j];
        sums.values[j] = sum_as_tree(terms);
      }
    }
    return sums;
  }

  ARCWELD_DEVICE void update(const float* k, const Column& corrections, const Gates& gates) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run keys = run_of(k, run);
#pragma unroll
      for (int i = 0; i < kRunSize * kOwnValues; ++i) {
        float& element = elements_[index_of(run, i % kRunSize, i / kRunSize)];
        element = updated(element, keys.values[i % kRunSize], corrections.values[i / kRunSize], gates);
      }
    }
  }

  // Calls `visit(j, column[j])` for each value that exists, in one of the threads that share it.
  template <class Visit>
  ARCWELD_DEVICE void for_each_once(const Column& column, const Visit& visit) const {
#pragma unroll
    for (int first = 0; first < kOwnValues; first += kTiling.key_lanes) {
      const int own = first + key_lane_;
      float value = column.values[first];
#pragma unroll
      for (int j = first + 1; j < kOwnValues; ++j) value = j == own ? column.values[j] : value;
      if (key_warp_ == 0 && own < min(kOwnValues, values_left_)) visit(own, value);
    }
  }

 private:
  static constexpr int kTileBarrier = 1;
  static constexpr bool kIsAlongKeys = kTiling.access == Access::kAlongKeys;
  static constexpr int kRunStep = kRunSize * kTiling.key_lanes * kTiling.key_warps;
  static constexpr int kRuns = kTiling.keys / kRunStep;
  static constexpr int kElements = kRuns * kRunSize * kOwnValues;
  static constexpr int kLineSize = kIsAlongKeys ? kRunSize : kOwnValues;
  static constexpr int kPieceSize = kTiling.access == Access::kStrided ? 1 : kLineSize;
  static constexpr int kPieces = kElements / kPieceSize;

  using Run = gpu::Vector<float, kRunSize>;
  // What one instruction moves.
  using Piece = gpu::Vector<State, kPieceSize>;

  // A thread's elements are numbered in the order of memory.
  ARCWELD_DEVICE static constexpr int index_of(int run, int key, int value) {
    return run * kRunSize * kOwnValues + (kIsAlongKeys ? value * kRunSize + key : key * kOwnValues + value);
  }
  ARCWELD_DEVICE static constexpr int key_of(int index) {
    return index / (kRunSize * kOwnValues) * kRunStep + (kIsAlongKeys ? index : index / kOwnValues) % kRunSize;
  }
  ARCWELD_DEVICE static constexpr int value_of(int index) {
    return (kIsAlongKeys ? index / kRunSize : index) % kOwnValues;
  }

  // Vectors are used only where K and V leave no run and no column ragged, and a state's offsets fit 32 bits.
  [[nodiscard]] ARCWELD_DEVICE bool has_piece(int piece) const {
    const int key = key_of(piece * kPieceSize);
    if constexpr (kTiling.access == Access::kStrided) return key < keys_left_ && value_of(piece) < values_left_;
    return key - key % kRunSize < keys_left_ && 0 < values_left_;
  }

  ARCWELD_DEVICE static int64_t piece_offset(int piece, const States& states) {
    const int key = key_of(piece * kPieceSize);
    const int value = value_of(piece * kPieceSize);
    if constexpr (kTiling.access == Access::kStrided) return states.offset(0, 0, 0, key, value);
    return kIsAlongKeys ? int64_t{value} * static_cast<int>(states.value_stride) + key
                        : int64_t{key} * static_cast<int>(states.key_stride);
  }

  // Through an intrinsic, since the compiler may split a plain store of a vector.
  ARCWELD_DEVICE static void store_piece(State* address, const Piece& piece) {
    if constexpr (kPieceSize == 1) {
      *address = piece.values[0];
    } else {
      using Bits = std::conditional_t<sizeof(Piece) == sizeof(uint4), uint4, uint2>;
      __stcg(reinterpret_cast<Bits*>(address), reinterpret_cast<const Bits&>(piece));
    }
  }

  [[nodiscard]] ARCWELD_DEVICE Run run_of(const float* x, int run) const {
    return *reinterpret_cast<const Run*>(x + first_key() + run * kRunStep);
  }

  [[nodiscard]] ARCWELD_DEVICE Column project_in_warp(const float* x) const {
    float terms[kOwnValues][kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run factors = run_of(x, run);
#pragma unroll
      for (int i = 0; i < kRunSize * kOwnValues; ++i) {
        float& term = terms[i / kRunSize][run];
        term = fmaf(elements_[index_of(run, i % kRunSize, i / kRunSize)], factors.values[i % kRunSize], term);
      }
    }
    Column sums;
#pragma unroll
    for (int j = 0; j < kOwnValues; ++j) {
      float sum = sum_as_tree(terms[j]);
#pragma unroll
      for (int half = kTiling.key_lanes / 2; half > 0; half /= 2) {
        sum += __shfl_xor_sync(gpu::kAllLanes, sum, kIsAlongKeys ? half : half * kTiling.value_lanes());
      }
      sums.values[j] = sum;
    }
    return sums;
  }

  int key_warp_;
  int key_lane_;
  int column_;
  int keys_left_;
  int values_left_;
  float elements_[kElements];
};

}  // namespace arcweld::delta
