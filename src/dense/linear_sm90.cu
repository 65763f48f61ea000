// The plain epilogue, with every tile: it stores the result, with its residual if there is one.
#include "dense/any_pack.cuh"
#include "dense/launches.cuh"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;
using gemm::Major;

template <class T>
struct AddResidual {
  using Element = T;

  struct Lane {
    [[nodiscard]] ARCWELD_DEVICE AnyPack load(int row) const {
      AnyPack pack;
      if (residual.is_live) pack.load(residual.at<const void>(row), is_float32);
      return pack;
    }

    ARCWELD_DEVICE void prefetch(int row) const { residual.prefetch(row); }

    ARCWELD_DEVICE void operator()(int row, gemm::RowPack<T> pack, const AnyPack& loaded) const {
      if (!residual.is_live) return out.store(row, pack);
      Floats sums;
      if (is_float32)
        loaded.widen<float>(sums);
      else
        loaded.widen<T>(sums);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += pack[i];
      if (!is_float32) return out.store(row, gemm::RowPack<T>::rounded(sums));
      out.at<float4>(row)[0] = {sums[0], sums[1], sums[2], sums[3]};
      out.at<float4>(row)[1] = {sums[4], sums[5], sums[6], sums[7]};
    }

    gemm::ColumnView<std::byte> out;
    gemm::ColumnView<std::byte> residual;
    bool is_float32;
  };

  // Its row 0 is the problem's `first_row`.
  AddResidual(const Plain& problem, int first_row)
      : element_bytes(problem.is_float32 ? sizeof(float) : sizeof(T)),
        out(bytes_of(problem.out, first_row)),
        residual(bytes_of(problem.residual, first_row)) {}

  [[nodiscard]] gemm::RowView<std::byte> bytes_of(const Matrix<void>& matrix, int first_row) const {
    if (matrix.data == nullptr) return {};
    const int64_t row_bytes = matrix.row_stride * element_bytes;
    return {static_cast<std::byte*>(matrix.data) + first_row * row_bytes, row_bytes};
  }

  [[nodiscard]] ARCWELD_DEVICE Lane open(const gemm::Column& column, int /*first_row*/) const {
    const int64_t offset = int64_t{column.joined} * element_bytes;
    return {out.from(offset, column.is_live), residual.from(offset, column.is_live), element_bytes == sizeof(float)};
  }

  int element_bytes;  // Of both.
  gemm::RowView<std::byte> out;
  gemm::RowView<std::byte> residual;
};

template <Major kMajorB, size_t kIndex = 0, class Epilogue>
void launch_with_tile(gemm::TileShape tile, const gpu::Stream& stream, const gemm::DenseOperands& operands,
                      const Epilogue& epilogue, unsigned* job_claims) {
  if constexpr (kIndex + 1 < tiles_for(kMajorB).size()) {
    if (tile != gemm::kTiles[kIndex])
      return launch_with_tile<kMajorB, kIndex + 1>(tile, stream, operands, epilogue, job_claims);
  }
  gemm::sm90::launch_dense_gemm<gemm::kTiles[kIndex], kMajorB>(stream, operands, epilogue, job_claims);
}

template <Major kMajorB>
void launch_major(const gpu::Stream& stream, const Plain& problem, unsigned* job_claims) {
  const gemm::DenseOperands& operands = problem.operands;
  gpu::with_16_bit_type(operands.dtype, [&]<class T>(T) {
    if (operands.is_fp8()) return gemm::sm90::launch_fp8_gemm(stream, operands, AddResidual<T>(problem, 0), job_claims);
    const int multiprocessors = gpu::multiprocessor_count(stream.device());
    const auto launch_rows = [&](int first, int count) {
      launch_with_tile<kMajorB>(gemm::choose_tile(tiles_for(kMajorB), count, operands.parts, multiprocessors), stream,
                                operands.row_range(first, count), AddResidual<T>(problem, first), job_claims);
    };
    const int rows = operands.rows();
    const int ahead =
        gemm::rows_before_tail(tiles_for(kMajorB), rows, operands.parts, k_steps_of(operands), multiprocessors);
    launch_rows(0, ahead);
    if (ahead < rows) launch_rows(ahead, rows - ahead);
  });
}

}  // namespace

void launch_plain(const gpu::Stream& stream, const Plain& problem, unsigned* job_claims) {
  (problem.is_backward ? launch_major<Major::kMN> : launch_major<Major::kK>)(stream, problem, job_claims);
}

void run_sm90(const Plain& problem, Arena& arena, const Site& site) {
  auto* const job_claims = arena.take<unsigned>(1);
  if (!arena.is_measuring() && problem.operands.rows() > 0) launch_plain(gpu::Stream(site), problem, job_claims);
}

}  // namespace arcweld::dense
