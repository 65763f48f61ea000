// The checks that the dense ops share, which turn their arguments into a GEMM's operands.
#pragma once

#include "arcweld/dense/linear.h"
#include "core/checks.h"
#include "core/hopper_site.h"
#include "dense/problems.h"
#include "gemm/dense_operands.h"

namespace arcweld::dense {

// The tensor's rows are contiguous, start on 16 bytes, and are whole packs.
void check_packs(Checks& check, std::string_view name, const TensorView& tensor, int pack_size = gemm::kPackSize);

// A matrix has columns, and sizes that the kernels can index.
void check_sizes(Checks& check, std::string_view name, const TensorView& matrix);

Norm check_norm(Checks& check, std::string_view name, const std::optional<TensorView>& weight, double eps,
                bool zero_centered, int width);

inline constexpr int kFp8PackSize = 16;

// FP8 values in packs, and their scales.
Matrix<std::uint8_t> check_bytes(Checks& check, std::string_view name, const TensorView& tensor, Dim rows, Dim cols);
float* check_scales(Checks& check, std::string_view name, const TensorView& tensor, Dim size);

// A tensor [M, cols] of `dtype`, in packs.
Matrix<void> check_rows(Checks& check, std::string_view name, const TensorView& tensor, DType dtype, int cols);

// Each names the size "M", and has `least_layers` to `most_layers` layers.
gemm::DenseOperands check_forward(Checks& check, const DenseInputs& inputs, size_t least_layers, size_t most_layers);
gemm::DenseOperands check_backward(Checks& check, const DenseUpstream& upstream);

}  // namespace arcweld::dense
