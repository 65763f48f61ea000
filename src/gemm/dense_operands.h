// The operands of a dense GEMM on 16-bit elements, whose weights stay where they lie.
//
//   result = bias + sum over the terms of A · B
//
// Terms follow one another along K, so an adapter is a few more k-steps, and several layers' gradients of one input
// are one sum. Parts lie side by side along N: each has its own B in every term, and its own bias.
#pragma once

#include <array>

#include "arcweld/tensor.h"
#include "core/matrix.h"

namespace arcweld::gemm {

inline constexpr int kMostParts = 3;
inline constexpr int kMostTerms = 4;
inline constexpr int kMostWeights = 6;                    // Terms times parts.
inline constexpr int64_t kMostRowStride = (1 << 30) - 1;  // Of what an epilogue reads or writes.
inline constexpr int kPackSize = 8;                       // Elements in 16 bytes.

struct Column {
  int part;
  int in_part;
  int joined;    // Among the columns of all the parts.
  bool is_live;  // False in the padding behind a part.
};

// How the parts are cut into tiles. Each starts a tile of its own, unless they are paired: then there are two of one
// width, and each has half of every tile.
struct Parts {
  void add(int width) {
    starts[count] = joined_width();
    widths[count++] = width;
  }

  [[nodiscard]] int joined_width() const { return count == 0 ? 0 : starts[count - 1] + widths[count - 1]; }

  [[nodiscard]] int tiles(int tile_n) const {
    if (is_paired) return ceil_div(widths[0], tile_n / 2);
    int tiles = 0;
    for (const int width : widths) tiles += ceil_div(width, tile_n);
    return tiles;
  }

  // The column at `offset` in the tile that starts at `tile_col`, a multiple of its width.
  template <int kTileN>
  [[nodiscard]] ARCWELD_INLINE Column locate(int tile_col, int offset) const {
    int part = 0;
    if (is_paired) {
      part = offset / (kTileN / 2);
      tile_col /= 2;
      offset %= kTileN / 2;
    } else {
      for (int passed = 0; passed < kMostParts - 1; ++passed) {
        const int padded = round_up(widths[passed], kTileN);
        if (part < passed || tile_col < padded) continue;
        tile_col -= padded;
        ++part;
      }
    }
    const int in_part = tile_col + offset;
    return {part, in_part, starts[part] + in_part, in_part < widths[part]};
  }

  std::array<int, kMostParts> widths{};
  std::array<int, kMostParts> starts{};
  int count = 0;
  bool is_paired = false;
};

// Of a first term in FP8, whose matrices are then given as pairs of elements.
struct Scales {
  const float* rows = nullptr;
  const float* cols = nullptr;  // Of the parts side by side. They start on 16 bytes.
};

// Every matrix has contiguous rows that start on 16 bytes, and are a whole number of packs long. None is empty.
struct DenseOperands {
  using Bits = Matrix<const std::uint16_t>;

  struct Term {
    Bits a;                          // [M, K].
    std::array<Bits, kMostParts> b;  // [N, K] if B is K-major, else [K, N].
  };

  [[nodiscard]] int rows() const { return terms[0].a.rows; }
  [[nodiscard]] bool is_fp8() const { return scales.cols != nullptr; }

  [[nodiscard]] int64_t k_size() const {
    int64_t size = 0;
    for (int term = 0; term < term_count; ++term) size += terms[term].a.cols;
    return size;
  }

  // Of 16-bit operands.
  [[nodiscard]] DenseOperands row_range(int first, int count) const {
    DenseOperands part = *this;
    for (int term = 0; term < term_count; ++term) part.terms[term].a = terms[term].a.row_range(first, count);
    return part;
  }

  DType dtype;
  Parts parts{};
  std::array<Term, kMostTerms> terms{};
  int term_count = 0;
  std::array<const void*, kMostParts> biases{};  // Of `dtype`, or null.
  Scales scales{};
};

}  // namespace arcweld::gemm
