// Runs a GEMM with its epilogue: inside it with the large tile, and else as a second kernel.
//
// The other tiles aren't persistent, so they would hide nothing. They are compiled only with the plain epilogue.
#pragma once

#include "dense/problems.h"
#include "gemm/sm90/fp8_gemm.cuh"

namespace arcweld::dense {

template <class T>
gemm::RowView<T> view_of(const Matrix<void>& matrix) {
  return {static_cast<T*>(matrix.data), matrix.row_stride};
}

constexpr std::span<const gemm::TileShape> tiles_for(gemm::Major major_b) {
  return std::span(gemm::kTiles).first(major_b == gemm::Major::kK ? gemm::kTiles.size() : gemm::kTilesForAnyMajor);
}

inline int64_t k_steps_of(const gemm::DenseOperands& operands) {
  return operands.k_size() / gemm::sm90::KStep<sizeof(std::uint16_t)>::kK;
}

void launch_plain(const gpu::Stream& stream, const Plain& problem, unsigned* job_claims);

// `make_epilogue` takes a value of the element type.
template <gemm::Major kMajorB, class MakeEpilogue>
void run_with_epilogue(const gemm::DenseOperands& operands, Arena& arena, const Site& site,
                       const MakeEpilogue& make_epilogue) {
  const int rows = operands.rows();
  const int width = operands.parts.joined_width();
  gemm::Parts unpaired = operands.parts;
  unpaired.is_paired = false;
  const bool is_fused =
      operands.is_fp8() || gemm::fuses_epilogue(tiles_for(kMajorB), rows, unpaired, k_steps_of(operands),
                                                gpu::multiprocessor_count(site.device));
  auto* const job_claims = arena.take<unsigned>(1);
  const Matrix<void> result{arena.take<std::uint16_t>(is_fused ? 0 : int64_t{rows} * width), rows, width, width};
  if (arena.is_measuring() || rows == 0) return;

  const gpu::Stream stream(site);
  gpu::with_16_bit_type(operands.dtype, [&]<class T>(T zero) {
    const auto epilogue = make_epilogue(zero);
    if (operands.is_fp8()) return gemm::sm90::launch_fp8_gemm(stream, operands, epilogue, job_claims);
    if (is_fused)
      return gemm::sm90::launch_dense_gemm<gemm::kLargeTile, kMajorB>(stream, operands, epilogue, job_claims);
    Plain plain{.operands = operands, .is_backward = kMajorB == gemm::Major::kMN, .out = result};
    plain.operands.parts = unpaired;
    launch_plain(stream, plain, job_claims);
    gemm::launch_epilogue(stream, view_of<const T>(result), rows, operands.parts, epilogue);
  });
}

}  // namespace arcweld::dense
