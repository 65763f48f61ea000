// Compiled once for each instruction set, as ARCWELD_ISA. The build also renames Eigen's namespace each time, or the
// linker would merge the copies of its templates.
#include <Eigen/Core>

#include "gemm/cpu/few_rows.h"
#include "gemm/cpu/multiply.h"

namespace arcweld::cpu::ARCWELD_ISA {
namespace {

template <int kOrder>
using Dense = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, kOrder>;

template <class Layout>
using View = Eigen::Map<Layout, Eigen::Unaligned, Eigen::OuterStride<>>;

template <class Visit>
void with_view(Matrix<const float> matrix, const Visit& visit) {
  if (matrix.col_stride == 1) {
    visit(View<const Dense<Eigen::RowMajor>>(matrix.data, matrix.rows, matrix.cols, matrix.row_stride));
  } else {
    visit(View<const Dense<Eigen::ColMajor>>(matrix.data, matrix.rows, matrix.cols, matrix.col_stride));
  }
}

}  // namespace

void multiply(Matrix<const float> a, Matrix<const float> b, Matrix<float> out, Write write) {
  View<Dense<Eigen::RowMajor>> result(out.data, out.rows, out.cols, out.row_stride);
  if (write == Write::kOverwrite) result.setZero();
  if (a.rows <= kFewRows) return b.col_stride == 1 ? add_scaled_rows(a, b, out) : add_dot_products(a, b, out);
  with_view(a, [&](const auto& left) { with_view(b, [&](const auto& right) { result.noalias() += left * right; }); });
}

}  // namespace arcweld::cpu::ARCWELD_ISA
