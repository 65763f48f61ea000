// A block's part of one head's state, held in registers: all of its keys, for some of its values.
//
// Keys come in runs of four. A sum over the keys is a chain of FMAs within each run, and then a binary tree over the
// runs, from the highest bit of a run's number to the lowest. The high bits lie within a thread, the middle ones
// within a warp and the low ones across warps. So every tiling adds in the same order, and gives the same bits.
#pragma once

#include <bit>

#include <cuda/std/array>
#include <cuda/std/tuple>

#include "cuda/floats.cuh"
#include "cuda/reduce.cuh"
#include "linear_attention/gated_delta.h"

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
  int resident;     // Blocks that must fit a multiprocessor's registers.

  [[nodiscard]] constexpr int value_lanes() const { return gpu::kWarpSize / key_lanes; }
  [[nodiscard]] constexpr int values() const { return own_values * value_lanes() * value_warps; }
  [[nodiscard]] constexpr int threads() const { return gpu::kWarpSize * key_warps * value_warps; }
};

// The sum of `term(i)` for i = kFirst, kFirst + kStep, and so on below kCount, in the order of the tree.
template <int kCount, int kFirst = 0, int kStep = 1, class Term>
ARCWELD_DEVICE auto tree_sum(const Term& term) {
  if constexpr (kStep == kCount) {
    return term(kFirst);
  } else {
    const auto left = tree_sum<kCount, kFirst, 2 * kStep>(term);
    return left + tree_sum<kCount, kFirst + kStep, 2 * kStep>(term);
  }
}

// One number for each of a thread's values.
template <int kSize>
struct Sums : gpu::Vector<float, kSize> {
  ARCWELD_DEVICE friend Sums operator+(Sums left, const Sums& right) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) left.values[j] += right.values[j];
    return left;
  }
};

// Each warp's part of S^T x, in shared memory.
template <Tiling kTiling>
struct Partials {
  using Own = Sums<kTiling.own_values>;

  [[nodiscard]] ARCWELD_DEVICE Own column_total(int column) const {
    return tree_sum<kTiling.key_warps>([&](int warp) { return parts[warp][column]; });
  }
  [[nodiscard]] ARCWELD_DEVICE float value_total(unsigned value) const {
    return tree_sum<kTiling.key_warps>(
        [&](int warp) { return parts[warp][value / kTiling.own_values].values[value % kTiling.own_values]; });
  }

  Own parts[kTiling.key_warps][kTiling.values() / kTiling.own_values];
};

// The elements stay in the state's own type: that rounds them after each token, and lets twice as many of 16 bits be
// in flight.
template <class State, Tiling kTiling>
class Tile {
 public:
  using Own = Sums<kTiling.own_values>;

  // `warp` counts the tile's own warps, and `values` is how many of the tile's values exist.
  ARCWELD_DEVICE Tile(unsigned warp, int key_size, int values) : key_warp_(warp % kTiling.key_warps) {
    const unsigned lane = gpu::lane_index();
    const unsigned value_lane = kIsAlongKeys ? lane / kTiling.key_lanes : lane % kTiling.value_lanes();
    key_lane_ = kIsAlongKeys ? lane % kTiling.key_lanes : lane / kTiling.value_lanes();
    column_ = warp / kTiling.key_warps * kTiling.value_lanes() + value_lane;
    values_left_ = values - first_value();
    keys_left_ = values_left_ > 0 ? key_size - first_key() : 0;
  }

  [[nodiscard]] ARCWELD_DEVICE int first_key() const { return kRunSize * (key_lane_ * kTiling.key_warps + key_warp_); }
  [[nodiscard]] ARCWELD_DEVICE int first_value() const { return column_ * kOwnValues; }

  // From here on, nothing is loaded or stored.
  ARCWELD_DEVICE void disconnect_if(bool condition) { keys_left_ = condition ? 0 : keys_left_; }

  // `corner` is the thread's first element. What isn't loaded is 0.
  ARCWELD_DEVICE void load(State* corner, const States& states) {
    for_each_piece(corner, states, [&](int piece, const Bits* address) { pieces_[piece] = *address; });
  }

  ARCWELD_DEVICE void store(State* corner, const States& states) const {
    for_each_piece(corner, states, [&](int piece, Bits* address) { *address = pieces_[piece]; });
  }

  // S^T k. All of the tile's threads call it together.
  [[nodiscard]] ARCWELD_DEVICE Own recall(const float* k, Partials<kTiling>& partials) const {
    const Own sums = across_lanes(tree_sum<kRuns>([&](int run) { return dot(widen<false>(run), run_of(k, run)); }));
    if constexpr (kTiling.key_warps == 1) return sums;
    share(sums, partials);
    gpu::block_sync();
    return partials.column_total(column_);
  }

  // What the block's other warps do meanwhile. A barrier for the tile's warps alone would serve, but racecheck then
  // reports hazards across the block's own barriers.
  ARCWELD_DEVICE static void join_recall() {
    if constexpr (kTiling.key_warps > 1) gpu::block_sync();
  }

  // Returns the thread's part of S^T q, from the new state before it is rounded.
  [[nodiscard]] ARCWELD_DEVICE Own update(const float* k, const float* q, const Own& corrections, const Gates& gates) {
    return tree_sum<kRuns>([&](int run) {
      const Factors keys = run_of(k, run);
      Run elements = widen<true>(run);
#pragma unroll
      for (int i = 0; i < kRunElements; ++i) {
        elements[i] = updated(elements[i], keys.values[key_of(i)], corrections.values[value_of(i)], gates);
      }
      narrow(run, elements);
      return dot(elements, run_of(q, run));
    });
  }

  [[nodiscard]] ARCWELD_DEVICE static Own across_lanes(Own sums) {
    gpu::butterfly_inwards<kTiling.key_lanes, kIsAlongKeys ? 1 : kTiling.value_lanes()>([&](gpu::Peer peer) {
#pragma unroll
      for (float& sum : sums.values) sum += peer(sum);
    });
    return sums;
  }

  ARCWELD_DEVICE void share(const Own& sums, Partials<kTiling>& partials) const {
    if (key_lane_ == 0) partials.parts[key_warp_][column_] = sums;
  }

 private:
  static constexpr int kOwnValues = kTiling.own_values;
  static constexpr bool kIsAlongKeys = kTiling.access == Access::kAlongKeys;
  static constexpr bool kIsStrided = kTiling.access == Access::kStrided;
  static constexpr int kRunStep = kRunSize * kTiling.key_lanes * kTiling.key_warps;
  static constexpr int kRuns = kTiling.keys / kRunStep;
  static constexpr int kRunElements = kRunSize * kOwnValues;
  // A piece is what one instruction moves.
  static constexpr int kVectorSize = kIsAlongKeys ? kRunSize : kOwnValues;
  static constexpr int kPieceSize = kIsStrided ? 1 : kVectorSize;
  static constexpr int kRunPieces = kRunElements / kPieceSize;
  static constexpr int kPieces = kRuns * kRunPieces;

  using Bits = ::cuda::std::tuple_element_t<std::countr_zero(kPieceSize * sizeof(State)) - 1,
                                            ::cuda::std::tuple<unsigned short, unsigned, uint2, uint4>>;
  using Factors = gpu::Vector<float, kRunSize>;
  // A run of keys for each of the thread's values, in the order of memory.
  using Run = ::cuda::std::array<float, kRunElements>;

  ARCWELD_DEVICE static constexpr int key_of(int i) { return kIsAlongKeys ? i % kRunSize : i / kOwnValues; }
  ARCWELD_DEVICE static constexpr int value_of(int i) { return kIsAlongKeys ? i / kRunSize : i % kOwnValues; }

  // Vectors are used only where no run and no thread's values are ragged.
  [[nodiscard]] ARCWELD_DEVICE bool has_piece(int piece) const {
    const int run_start = piece / kRunPieces * kRunStep;
    if constexpr (!kIsStrided) return run_start < keys_left_;
    return run_start + key_of(piece % kRunPieces) < keys_left_ && value_of(piece % kRunPieces) < values_left_;
  }

  template <class Visit>
  ARCWELD_DEVICE void for_each_piece(State* corner, const States& states, const Visit& visit) const {
    const int64_t key_stride = kIsAlongKeys ? 1 : states.strides[kKeyAxis];
#pragma unroll
    for (int line = 0; line < kRunPieces; ++line) {
      // Each address is a step from the last. Left alone, the compiler multiplies for each, and keeps them all.
      corner = gpu::computed_here(corner);
      State* address = corner;
#pragma unroll
      for (int piece = line; piece < kPieces; piece += kRunPieces) {
        __builtin_assume(__isGlobal(address));
        if (has_piece(piece)) visit(piece, reinterpret_cast<Bits*>(address));
        address += kRunStep * key_stride;
        if constexpr (!kIsAlongKeys) address = gpu::computed_here(address);
      }
      const int from = line * kPieceSize;
      const int to = from + kPieceSize;
      corner += (key_of(to) - key_of(from)) * key_stride + (value_of(to) - value_of(from)) * states.strides[kValueAxis];
    }
  }

  // The second use takes other instructions, or the compiler would keep the first's results in twice the registers.
  // float16 has only one way to widen, and so no room for the widest tiles.
  template <bool kAgain>
  [[nodiscard]] ARCWELD_DEVICE Run widen(int run) const {
    Run elements;
    if constexpr (sizeof(State) == sizeof(float)) {
      memcpy(&elements, &pieces_[run * kRunPieces], sizeof(elements));
    } else {
      uint32_t pairs[kRunElements / 2];
      memcpy(pairs, &pieces_[run * kRunPieces], sizeof(pairs));
#pragma unroll
      for (int i = 0; i < kRunElements / 2; ++i) {
        if constexpr (gpu::kIsBFloat16<State>) {
          elements[2 * i] = __uint_as_float(kAgain ? __byte_perm(pairs[i], 0, 0x1044) : pairs[i] << 16U);
          elements[2 * i + 1] = __uint_as_float(kAgain ? __byte_perm(pairs[i], 0, 0x3244) : pairs[i] & 0xFFFF0000U);
        } else {
          elements[2 * i] = __half2float(__ushort_as_half(pairs[i] & 0xFFFFU));
          elements[2 * i + 1] = __half2float(__ushort_as_half(pairs[i] >> 16U));
        }
      }
    }
    return elements;
  }

  ARCWELD_DEVICE void narrow(int run, const Run& elements) {
    if constexpr (sizeof(State) == sizeof(float)) {
      memcpy(&pieces_[run * kRunPieces], &elements, sizeof(elements));
    } else {
      uint32_t pairs[kRunElements / 2];
#pragma unroll
      for (int i = 0; i < kRunElements / 2; ++i) pairs[i] = gpu::pack_pair<State>(elements[2 * i], elements[2 * i + 1]);
      memcpy(&pieces_[run * kRunPieces], pairs, sizeof(pairs));
    }
  }

  [[nodiscard]] ARCWELD_DEVICE Factors run_of(const float* x, int run) const {
    return *reinterpret_cast<const Factors*>(x + first_key() + run * kRunStep);
  }

  ARCWELD_DEVICE static Own dot(const Run& elements, const Factors& factors) {
    Own sums{};
#pragma unroll
    for (int i = 0; i < kRunElements; ++i) {
      sums.values[value_of(i)] = fmaf(elements[i], factors.values[key_of(i)], sums.values[value_of(i)]);
    }
    return sums;
  }

  int key_warp_;
  int key_lane_;
  int column_;
  int keys_left_;
  int values_left_;
  Bits pieces_[kPieces] = {};
};

}  // namespace arcweld::delta
