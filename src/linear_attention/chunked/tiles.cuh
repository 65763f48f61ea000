// A chunk's matrices and vectors, and their ways to and from the tensors of tokens.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/tensor_map.cuh"
#include "gemm/sm90/matrix_mma.cuh"
#include "linear_attention/chunked/plan.cuh"

namespace arcweld::chunked {

using gemm::sm90::await;
using gemm::sm90::mma;
using gemm::sm90::mma_add;
using gemm::sm90::RegisterMatrix;
using gemm::sm90::SharedMatrix;
using gemm::sm90::SplitMatrix;
using gemm::sm90::transposed;

// A warpgroup takes a slice of a head's values, and the rows of the transposed state that go with them.
inline constexpr int kSliceSize = gemm::sm90::kMatrixRows;
inline constexpr int kSlices = kHeadSize / kSliceSize;

using Square = SharedMatrix<kChunk>;
using Wide = SharedMatrix<kHeadSize>;
using SquareSums = gemm::Accumulator<1, kChunk>;
using WideSums = gemm::Accumulator<1, kHeadSize>;
using SquareRegisters = RegisterMatrix<kChunk>;
using WideRegisters = RegisterMatrix<kHeadSize>;

// A thread's entries of a vector in shared memory that has one for each row of a matrix, or for each column.
struct ByRow {
  ARCWELD_DEVICE explicit ByRow(const float* vector) {
#pragma unroll
    for (int r = 0; r < SquareSums::kOwnRows; ++r) values[r] = vector[SquareSums::row(r)];
  }
  ARCWELD_DEVICE float operator[](int r) const { return values[r]; }

  float values[SquareSums::kOwnRows];
};

struct ByColumn {
  ARCWELD_DEVICE explicit ByColumn(const float* vector) {
#pragma unroll
    for (int c = 0; c < SquareSums::kOwnCols; c += 2) {
      pairs[c / 2] = *reinterpret_cast<const float2*>(vector + SquareSums::col(c));
    }
  }
  ARCWELD_DEVICE float operator[](int c) const { return c % 2 == 0 ? pairs[c / 2].x : pairs[c / 2].y; }

  float2 pairs[SquareSums::kOwnCols / 2];
};

// How many tokens a thread's r-th row comes after its c-th column.
ARCWELD_DEVICE int lag(int r, int c) { return SquareSums::row(r) - SquareSums::first_col() - SquareSums::col_step(c); }

// 0 where the row comes less than `least_lag` after the column, whatever the value is.
ARCWELD_DEVICE float if_lower(float value, int r, int c, int least_lag) { return lag(r, c) >= least_lag ? value : 0; }

// Over the lanes that share a row.
ARCWELD_DEVICE float row_sum(float value) {
  gpu::butterfly_inwards<SquareSums::kLanesPerRow>([&](gpu::Peer peer) { value += peer(value); });
  return value;
}

// Adds the dot product of two pieces of eight bf16s.
ARCWELD_DEVICE float add_dot(float sum, const uint4& a, const uint4& b) {
  const auto add = [&](uint32_t left, uint32_t right) {
    const float2 x = gemm::sm90::unpack_pair(left);
    const float2 y = gemm::sm90::unpack_pair(right);
    sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  };
  add(a.x, b.x);
  add(a.y, b.y);
  add(a.z, b.z);
  add(a.w, b.w);
  return sum;
}

// Loads a chunk of one head by TMA.
//
// The map has two axes along the tokens: a chunk's first token, and the row within it. A short chunk starts at a
// negative row, so TMA gives its padding as zeros, and never reads another sequence.
class TokenMap {
 public:
  TokenMap(const ByToken& tensor, int heads, int tokens) {
    if (tokens == 0) return;
    const auto [token_stride, head_stride] = tensor.strides;
    const Matrix<const gpu::BFloat16> chunk{tensor.at<gpu::BFloat16>(), kChunk, kHeadSize, token_stride};
    map_ =
        gpu::make_tensor_map(chunk, kChunk, gpu::OuterAxis{heads, head_stride}, gpu::OuterAxis{tokens, token_stride});
  }

  [[nodiscard]] ARCWELD_DEVICE gpu::GlobalBox<4> box(const Chunk& chunk, int head, int panel) const {
    return {&map_, {panel * gpu::kBoxCols, -chunk.padding, head, chunk.first_token}};
  }

  ARCWELD_DEVICE void load(Wide& shared, const Chunk& chunk, int head, gpu::Barrier& landed) const {
#pragma unroll
    for (int panel = 0; panel < Wide::kPanels; ++panel) {
      gpu::tma_load(&shared.panel(panel), box(chunk, head, panel), landed);
    }
  }

 private:
  CUtensorMap map_{};
};

// Each warp writes its rows of `shared` to a head's columns from `first_col` on, but for the padding.
template <int kCols>
ARCWELD_DEVICE void store_tokens(const ByToken& tensor, const Chunk& chunk, int head, int first_col,
                                 SharedMatrix<kCols>& shared) {
  constexpr int kLanesPerRow = kCols / Square::kPieceCols;
  constexpr int kRowsAtOnce = gpu::kWarpSize / kLanesPerRow;
  const int first_row = gpu::warp_index_in_group() * gemm::sm90::kWarpRows + gpu::lane_index() / kLanesPerRow;
  const int col = gpu::lane_index() % kLanesPerRow * Square::kPieceCols;
  const int64_t first = tensor.offset(chunk.token(first_row), head) + first_col + col;
#pragma unroll
  for (int step = 0; step < gemm::sm90::kWarpRows; step += kRowsAtOnce) {
    const uint4 piece = shared.piece(first_row + step, col);
    auto* out = static_cast<gpu::BFloat16*>(tensor.data) + first + tensor.offset(step);
    if (chunk.has(first_row + step)) *reinterpret_cast<uint4*>(out) = piece;
  }
}

}  // namespace arcweld::chunked
