// NVFP4 on the CPU. Rows are cut into pieces that stay in the first-level cache from one step to the next.
#include <algorithm>
#include <bit>
#include <cstring>

#include "core/cpu.h"
#include "core/silu.h"
#include "decode/nvfp4.h"

namespace arcweld::nvfp4 {
namespace {

static_assert(std::endian::native == std::endian::little, "a word's first nibble must come first in memory");

constexpr int kPieceCols = 1024;
constexpr int kPieceBlocks = kPieceCols / kBlockCols;

struct Piece {
  int64_t row;
  int64_t first_col;
  int cols;
  int64_t row_cols;

  [[nodiscard]] int blocks() const { return cols / kBlockCols; }
  [[nodiscard]] int64_t first_element() const { return row * row_cols + first_col; }
  [[nodiscard]] int64_t scale_at(int block) const {
    return scale_offset(row, first_col / kBlockCols + block, ceil_div(row_cols, kTileCols));
  }
  void load(const Rows& rows, float* out) const { cpu::load_row(column_range(rows, first_col, cols), row, out); }
};

template <class Visit>
void for_each_piece(int64_t rows, int64_t cols, const Context& context, const Visit& visit) {
  const int64_t across = ceil_div(cols, kPieceCols);
  cpu::parallel_ranges(rows * across, kPieceCols, context, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      const int64_t first_col = index % across * kPieceCols;
      visit(Piece{index / across, first_col, static_cast<int>(std::min<int64_t>(kPieceCols, cols - first_col)), cols});
    }
  });
}

void round_to(DType dtype, float* values, int count) {
  if (dtype == DType::kFloat32) return;
  alignas(std::uint16_t) std::byte narrow[kPieceCols * sizeof(std::uint16_t)];
  cpu::store_floats(values, count, narrow, dtype, 0);
  cpu::load_row({.data = narrow, .dtype = dtype, .count = 1, .width = count}, 0, values);
}

// Turns gates into SiLU(gate) * up.
ARCWELD_VECTORIZED void activate(float* values, const float* up, int count, DType dtype, Nvfp4Rounding rounding) {
  for (int i = 0; i < count; ++i) values[i] = silu(values[i]);
  if (rounding == Nvfp4Rounding::kFlashRt) round_to(dtype, values, count);
  for (int i = 0; i < count; ++i) values[i] *= up[i];
  round_to(dtype, values, count);
}

template <Nvfp4Rounding kRounding>
ARCWELD_INLINE void encode_as(const float* values, int64_t blocks, float global_scale, uint32_t* words,
                              uint32_t* scale_bytes) {
  for (int64_t block = 0; block < blocks; ++block) {
    const float* first = values + block * kBlockCols;
    const auto encoder = BlockEncoder<kRounding>::of(max_magnitude<kBlockCols>(first), global_scale);
    scale_bytes[block] = encoder.scale_byte;
    words[2 * block] = encoder.pack(first);
    words[2 * block + 1] = encoder.pack(first + kWordCols);
  }
}

ARCWELD_VECTORIZED void encode(const float* values, int blocks, Nvfp4Rounding rounding, float global_scale,
                               uint32_t* words, uint32_t* scale_bytes) {
  if (rounding == Nvfp4Rounding::kNearest) {
    encode_as<Nvfp4Rounding::kNearest>(values, blocks, global_scale, words, scale_bytes);
  } else {
    encode_as<Nvfp4Rounding::kFlashRt>(values, blocks, global_scale, words, scale_bytes);
  }
}

ARCWELD_VECTORIZED void decode_block(const uint8_t* bytes, int64_t stride, float scale, float global_scale,
                                     float* out) {
  uint32_t words[2] = {};
  for (int i = 0; i < kBlockCols / 2; ++i) words[i / 4] |= uint32_t{bytes[i * stride]} << (i % 4 * 8);
  for (const uint32_t word : words) {
#pragma omp simd
    for (int i = 0; i < kWordCols; ++i) out[i] = decode(word >> (4 * i), scale, global_scale);
    out += kWordCols;
  }
}

}  // namespace

void run_cpu(const Quantize& problem, const Context& context) {
  const Rows& input = problem.input;
  const float global_scale = load_global_scale(problem.global_scale);
  std::fill_n(problem.scales, nvfp4_scale_bytes(input.count, input.width), 0);
  for_each_piece(input.count, input.width, context, [&](const Piece& piece) {
    float values[kPieceCols];
    piece.load(input, values);
    if (problem.up) {
      float up[kPieceCols];
      piece.load(*problem.up, up);
      activate(values, up, piece.cols, input.dtype, problem.rounding);
    }
    uint32_t words[kPieceCols / kWordCols];
    uint32_t scale_bytes[kPieceBlocks];
    encode(values, piece.blocks(), problem.rounding, global_scale, words, scale_bytes);
    std::memcpy(problem.packed + piece.first_element() / 2, words, piece.cols / 2);
    for (int block = 0; block < piece.blocks(); ++block) problem.scales[piece.scale_at(block)] = scale_bytes[block];
  });
}

void run_cpu(const Dequantize& problem, const Context& context) {
  const Rows& packed = problem.packed;
  const float global_scale = load_global_scale(problem.global_scale);
  for_each_piece(packed.count, 2 * packed.width, context, [&](const Piece& piece) {
    const auto* row = packed.row<uint8_t>(piece.row);
    float values[kPieceCols];
    for (int block = 0; block < piece.blocks(); ++block) {
      const int col = block * kBlockCols;
      const float scale = Scale::decode(problem.scales[piece.scale_at(block) * problem.scale_stride]);
      decode_block(row + (piece.first_col + col) / 2 * packed.column_stride, packed.column_stride, scale, global_scale,
                   values + col);
    }
    cpu::store_floats(values, piece.cols, problem.out, problem.out_dtype, piece.first_element());
  });
}

}  // namespace arcweld::nvfp4
