#include "head/gradient_products_cpu.h"

#include <array>

namespace arcweld::head {

CpuGradientProducts::CpuGradientProducts(const Operands& head, const Gradients& gradients, SlabWalk& walk, Arena& arena)
    : head_(head),
      gradients_(gradients),
      walk_(walk),
      scratch_(arena, walk.threads()),
      slab_(Matrix<float>::take(arena, SlabWalk::room_for(head.tokens), walk.slab_cols())),
      hidden_totals_(Matrix<float>::take(arena, gradients.hidden.is_wanted() ? head.tokens : 0, head.width)) {}

void CpuGradientProducts::run(const std::function<void(const Matrix<float>& dz, int first_col)>& make_dz) const {
  gradients_.zero_padding(head_, [](std::byte* memory, size_t bytes) { std::fill_n(memory, bytes, std::byte{}); });
  walk_.for_each_slab([&](int first_col) {
    const Matrix<float> dz = Block{0, walk_.live(), 0, walk_.weight().rows}.of(slab_);
    make_dz(dz, first_col);
    if (gradients_.hidden.is_wanted()) add_hidden_gradient(dz, first_col);
    if (gradients_.weight.is_wanted()) store_weight_gradient(dz, first_col);
    if (gradients_.bias.is_wanted()) store_bias_gradient(dz, first_col);
  });
  if (gradients_.hidden.is_wanted()) store_hidden_gradient();
}

// Each slab's part is summed apart, so that a total is rounded only once for it.
void CpuGradientProducts::add_hidden_gradient(const Matrix<float>& dz, int first_col) const {
  walk_.for_each_block(dz.rows, head_.width, [&](const Block& block, int thread) {
    const Matrix<float> totals = block.of(hidden_totals_);
    const Matrix<float> sums = first_col == 0 ? totals : scratch_.of(block, thread);
    cpu::multiply(dz.row_range(block.row, block.rows), walk_.weight().col_range(block.col, block.cols), sums);
    if (first_col == 0) return;
    for (int row = 0; row < block.rows; ++row) {
      std::transform(totals.at(row), totals.at(row, block.cols), sums.at(row), totals.at(row), std::plus{});
    }
  });
}

void CpuGradientProducts::store_hidden_gradient() const {
  const auto [data, dtype] = gradients_.hidden;
  const int64_t width = head_.width;
  std::fill_n(static_cast<std::byte*>(data), head_.tokens * width * size_of(dtype), std::byte{});
  if (head_.vocab == 0) return;
  walk_.for_each_row(walk_.live(), [&](int slot) {
    cpu::store_floats(hidden_totals_.at(slot), width, gradients_.hidden.data, gradients_.hidden.dtype,
                      walk_.token(slot) * width);
  });
}

void CpuGradientProducts::store_weight_gradient(const Matrix<float>& dz, int first_col) const {
  walk_.for_each_block(dz.cols, head_.width, [&](const Block& block, int thread) {
    const Matrix<float> sums = scratch_.of(block, thread);
    cpu::multiply(dz.transposed().row_range(block.row, block.rows), walk_.hidden().col_range(block.col, block.cols),
                  sums);
    for (int row = 0; row < block.rows; ++row) {
      store(sums.at(row), block.cols, gradients_.weight,
            int64_t{first_col + block.row + row} * head_.width + block.col);
    }
  });
}

void CpuGradientProducts::store_bias_gradient(const Matrix<float>& dz, int first_col) const {
  walk_.for_each_block(1, dz.cols, [&](const Block& block, int /*thread*/) {
    // The tokens are summed one after another, which in fp32 would lose digits over a large batch.
    std::array<double, kBlockCols> sums{};
    for (int slot = 0; slot < dz.rows; ++slot) {
      for (int i = 0; i < block.cols; ++i) sums[i] += *dz.at(slot, block.col + i);
    }
    std::array<float, kBlockCols> rounded{};
    std::ranges::transform(sums, rounded.begin(), [](double sum) { return static_cast<float>(sum); });
    store(rounded.data(), block.cols, gradients_.bias, first_col + block.col);
  });
}

void CpuGradientProducts::store(const float* values, int count, const Gradient& gradient, int64_t first) const {
  if (!gradients_.accumulate) return cpu::store_floats(values, count, gradient.data, gradient.dtype, first);
  float* totals = static_cast<float*>(gradient.data) + first;
  std::transform(totals, totals + count, values, totals, std::plus{});
}

}  // namespace arcweld::head
