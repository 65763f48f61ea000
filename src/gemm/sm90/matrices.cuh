// Whole bf16 matrices of 64 rows, in shared memory or in a warpgroup's registers, for kernels that chain small
// products. Warp w of the warpgroup owns rows 16w to 16w + 15 of whatever is in registers.
#pragma once

#include "cuda/ptx_sm80.cuh"
#include "cuda/ptx_sm90.cuh"
#include "gemm/sm90/k_step.cuh"
#include "gemm/tile/accumulator.cuh"

namespace arcweld::gemm::sm90 {

inline constexpr int kMatrixRows = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kPanelCols = KStep<2>::kK;
inline constexpr int kPanelBytes = kMatrixRows * kSwizzleBytes;

// Panels of 64 columns, each as TMA's swizzle lays it out. In shared memory it starts on 1,024 bytes. Global memory may
// hold its image, which a plain bulk copy loads.
template <int kCols>
struct SharedMatrix {
  static constexpr int kPanels = kCols / kPanelCols;
  static constexpr int kPieceCols = 8;
  static constexpr int kPiecesPerLine = kPanelCols / kPieceCols;

  // The 16 bytes that start at `col`.
  ARCWELD_DEVICE uint4& piece(int row, int col) {
    return pieces[col / kPanelCols][row][(col / kPieceCols ^ row) & (kPiecesPerLine - 1)];
  }

  ARCWELD_DEVICE SharedMatrix<kPanelCols>& panel(int index) {
    return *reinterpret_cast<SharedMatrix<kPanelCols>*>(pieces[index]);
  }

  uint4 pieces[kPanels][kMatrixRows][kPiecesPerLine];
};

// The two bf16s of a register, the first in its low half.
ARCWELD_DEVICE float2 unpack_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xFFFF0000U)};
}

// A thread has the elements that it has of an `Accumulator`, under the same numbers.
template <int kCols>
struct RegisterMatrix {
  static constexpr int kStepCols = KStep<2>::kMmaK;
  static constexpr int kSteps = kCols / kStepCols;

  // Rounds each `element(r, c)`.
  template <class Element>
  ARCWELD_DEVICE static RegisterMatrix of(const Element& element) {
    RegisterMatrix matrix;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int r = i % 2;
      const int c = i - r;
      matrix.steps[i / 4][i % 4] = gpu::pack_pair<gpu::BFloat16>(element(r, c), element(r, c + 1));
    }
    return matrix;
  }

  ARCWELD_DEVICE static RegisterMatrix rounded(Accumulator<1, kCols>& sums) {
    return of([&](int r, int c) { return sums.at(r, c); });
  }

  [[nodiscard]] ARCWELD_DEVICE float at(int r, int c) const {
    const float2 pair = unpack_pair(steps[c / 4][c % 4 / 2 * 2 + r]);
    return c % 2 == 0 ? pair.x : pair.y;
  }

  template <bool kTranspose = false>
  ARCWELD_DEVICE static RegisterMatrix load(SharedMatrix<kCols>& shared) {
    RegisterMatrix matrix;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      gpu::load_matrices<kTranspose>(matrix.steps[step], lane_piece<kTranspose>(shared, step));
    }
    return matrix;
  }

  template <bool kTranspose = false>
  ARCWELD_DEVICE void store(SharedMatrix<kCols>& shared) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      gpu::store_matrices<kTranspose>(lane_piece<kTranspose>(shared, step), steps[step]);
    }
  }

  ARCWELD_DEVICE static RegisterMatrix load_transposed(SharedMatrix<kCols>& shared) { return load<true>(shared); }
  ARCWELD_DEVICE void store_transposed(SharedMatrix<kCols>& shared) const { store<true>(shared); }

  // To an image in global memory, by way of this warp's rows of `staging`.
  ARCWELD_DEVICE void save(SharedMatrix<kCols>& image, SharedMatrix<kCols>& staging) const {
    constexpr int kPerLine = SharedMatrix<kCols>::kPiecesPerLine;
    store(staging);
    __syncwarp();
    const int first_row = gpu::warp_index_in_group() * kWarpRows + gpu::lane_index() / kPerLine;
    const int piece = gpu::lane_index() % kPerLine;
#pragma unroll
    for (int panel = 0; panel < SharedMatrix<kCols>::kPanels; ++panel) {
#pragma unroll
      for (int row = 0; row < kWarpRows; row += gpu::kWarpSize / kPerLine) {
        image.pieces[panel][first_row + row][piece] = staging.pieces[panel][first_row + row][piece];
      }
    }
    __syncwarp();
  }

  uint32_t steps[kSteps][4];

 private:
  // The line of an 8x8 block whose address this lane gives to ldmatrix or stmatrix.
  template <bool kTranspose>
  ARCWELD_DEVICE static uint4* lane_piece(SharedMatrix<kCols>& shared, int step) {
    static_assert(!kTranspose || kCols == kMatrixRows);
    const int block = gpu::lane_index() / 8;
    const int line = gpu::lane_index() % 8;
    const int row = gpu::warp_index_in_group() * kWarpRows + block % 2 * 8;
    const int col = step * kStepCols + block / 2 * 8;
    return kTranspose ? &shared.piece(col + line, row) : &shared.piece(row + line, col);
  }
};

// A matrix to 16 significant bits, as the sum of two.
template <int kCols>
struct SplitMatrix {
  template <class Element>
  ARCWELD_DEVICE static SplitMatrix of(const Element& element) {
    const auto high = RegisterMatrix<kCols>::of(element);
    return {high, RegisterMatrix<kCols>::of([&](int r, int c) { return element(r, c) - high.at(r, c); })};
  }

  RegisterMatrix<kCols> high;
  RegisterMatrix<kCols> low;
};

}  // namespace arcweld::gemm::sm90
