// Products of whole matrices, written as on paper: `mma(scores, q, transposed(k))`. For a whole warpgroup.
#pragma once

#include "cuda/wgmma_registers.cuh"
#include "gemm/sm90/matrices.cuh"

namespace arcweld::gemm::sm90 {

// A matrix in shared memory or its transpose, as wgmma reads it.
template <int kStoredCols, bool kIsTransposed>
struct SharedOperand {
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kRows = kTransposed ? kStoredCols : kMatrixRows;
  static constexpr int kCols = kTransposed ? kMatrixRows : kStoredCols;

  ARCWELD_DEVICE explicit SharedOperand(const SharedMatrix<kStoredCols>& matrix)
      : descriptor(gpu::describe_operand(gpu::shared_address(&matrix), kPanelBytes)) {}

  // From index `k` on, of a sum that runs along the stored rows (K-major) or across them.
  template <bool kIsKMajor>
  [[nodiscard]] ARCWELD_DEVICE uint64_t from(int k) const {
    const int bytes = kIsKMajor ? k / kPanelCols * kPanelBytes + k % kPanelCols * 2 : k * kSwizzleBytes;
    return gpu::advance_operand(descriptor, bytes);
  }

  uint64_t descriptor;
};

template <int kCols>
ARCWELD_DEVICE SharedOperand<kCols, true> transposed(const SharedMatrix<kCols>& matrix) {
  return SharedOperand<kCols, true>(matrix);
}

namespace detail {

template <int kCols>
ARCWELD_DEVICE SharedOperand<kCols, false> operand(const SharedMatrix<kCols>& matrix) {
  return SharedOperand<kCols, false>(matrix);
}

template <int kCols>
ARCWELD_DEVICE SharedOperand<kCols, true> operand(const SharedOperand<kCols, true>& view) {
  return view;
}

// Keeps the arithmetic that makes it above the fence that precedes its wgmmas.
template <int kCols>
ARCWELD_DEVICE RegisterMatrix<kCols> operand(RegisterMatrix<kCols> matrix) {
#pragma unroll
  for (int i = 0; i < 4 * RegisterMatrix<kCols>::kSteps; ++i) {
    matrix.steps[i / 4][i % 4] = gpu::computed_here(matrix.steps[i / 4][i % 4]);
  }
  return matrix;
}

template <int kCols, int kStoredCols, bool kTransposed, class B>
ARCWELD_DEVICE void issue(Accumulator<1, kCols>& acc, const SharedOperand<kStoredCols, kTransposed>& a, const B& b,
                          bool accumulate) {
  using A = SharedOperand<kStoredCols, kTransposed>;
  static_assert(A::kRows == kMatrixRows && A::kCols == B::kRows && kCols <= B::kCols);
#pragma unroll
  for (int k = 0; k < B::kRows; k += KStep<2>::kMmaK) {
    gpu::wgmma<gpu::BFloat16, kTransposed, !B::kTransposed>(acc.strips[0], a.template from<!kTransposed>(k),
                                                            b.template from<B::kTransposed>(k), accumulate || k > 0);
  }
}

template <int kCols, int kDepth, class B>
ARCWELD_DEVICE void issue(Accumulator<1, kCols>& acc, const RegisterMatrix<kDepth>& a, const B& b, bool accumulate) {
  static_assert(kDepth == B::kRows && kCols <= B::kCols);
#pragma unroll
  for (int k = 0; k < kDepth; k += KStep<2>::kMmaK) {
    gpu::wgmma_from_registers<!B::kTransposed>(acc.strips[0], a.steps[k / KStep<2>::kMmaK],
                                               b.template from<B::kTransposed>(k), accumulate || k > 0);
  }
}

template <bool kAccumulate, class Acc, class A, class B>
ARCWELD_DEVICE void start(Acc& acc, const A& a, const B& b) {
  const auto left = operand(a);
  if constexpr (kAccumulate) gpu::pin_registers(acc.strips[0]);
  gpu::wgmma_begin();
  issue(acc, left, operand(b), kAccumulate);
  gpu::wgmma_commit();
}

}  // namespace detail

// Starts acc = a * b, with as many of the columns of `b` as it has.
template <int kCols, class A, class B>
ARCWELD_DEVICE void mma(Accumulator<1, kCols>& acc, const A& a, const B& b) {
  detail::start<false>(acc, a, b);
}

// Starts acc += a * b. It may follow a product into `acc` that is still running.
template <int kCols, class A, class B>
ARCWELD_DEVICE void mma_add(Accumulator<1, kCols>& acc, const A& a, const B& b) {
  detail::start<true>(acc, a, b);
}

// Waits for all but this warp's last `kLater` products. Only then may it use the sums of the others.
template <int kLater = 0, int... kCols>
ARCWELD_DEVICE void await(Accumulator<1, kCols>&... done) {
  gpu::wgmma_await<kLater>();
  (gpu::pin_registers(done.strips[0]), ...);
}

}  // namespace arcweld::gemm::sm90
