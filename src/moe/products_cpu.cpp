// The grouped products on the CPU, in fp32.
//
// Each task owns one block of one expert's result, and no sum crosses tasks: the bits don't depend on the number of
// threads.
#include <algorithm>
#include <array>
#include <vector>

#include "core/cpu.h"
#include "gemm/cpu_product.h"
#include "moe/products.h"

namespace arcweld::moe {
namespace {

constexpr int kBlockSize = 256;
constexpr int kBlockDepth = 1024;

struct ThreadScratch {
  float a[kBlockSize * kBlockDepth];
  float b[kBlockSize * kBlockDepth];
  float sums[kBlockSize * kBlockSize];
};

// A strided matrix of any float type.
class AnyMatrix {
 public:
  explicit AnyMatrix(const TensorView& tensor, int expert = 0)
      : dtype_(tensor.dtype()), layout_(matrix_of<const std::byte>(tensor)) {
    if (tensor.rank() == 3) layout_.data += expert * tensor.strides()[0] * size_of(dtype_);
  }

  [[nodiscard]] int rows() const { return layout_.rows; }
  [[nodiscard]] int cols() const { return layout_.cols; }

  [[nodiscard]] AnyMatrix transposed() const {
    AnyMatrix result = *this;
    result.layout_ = layout_.transposed();
    return result;
  }

  // At most `count` rows.
  [[nodiscard]] AnyMatrix row_range(int first, int count) const {
    AnyMatrix result = *this;
    result.layout_.data += first * layout_.row_stride * size_of(dtype_);
    result.layout_.rows = std::min(count, rows() - first);
    return result;
  }
  [[nodiscard]] AnyMatrix col_range(int first, int count) const {
    return transposed().row_range(first, count).transposed();
  }

  void load_row(int row, float* out) const {
    const Rows one{.data = row_range(row, 1).layout_.data,
                   .dtype = dtype_,
                   .count = 1,
                   .width = cols(),
                   .column_stride = layout_.col_stride};
    cpu::load_row(one, 0, out);
  }

  // Rows are contiguous.
  void store_row(int row, const float* values) const {
    cpu::store_floats(values, cols(), const_cast<std::byte*>(layout_.data), dtype_, row * layout_.row_stride);
  }

  // Where it lies if it is fp32 already, or else in `room`.
  [[nodiscard]] Matrix<const float> as_floats(float* room) const {
    const bool by_columns = layout_.row_stride == 1 && layout_.col_stride != 1;
    return by_columns ? transposed().rows_as_floats(room).transposed() : rows_as_floats(room);
  }

 private:
  [[nodiscard]] Matrix<const float> rows_as_floats(float* room) const {
    if (dtype_ == DType::kFloat32 && layout_.col_stride == 1 && layout_.row_stride >= cols()) {
      return {reinterpret_cast<const float*>(layout_.data), rows(), cols(), layout_.row_stride};
    }
    for (int row = 0; row < rows(); ++row) load_row(row, room + int64_t{row} * cols());
    return {room, rows(), cols(), cols()};
  }

  DType dtype_;
  Matrix<const std::byte> layout_;  // Its strides count elements.
};

// out = a * b, plus a row of `bias` if there is one. `out` is at most a block.
void multiply_block(const AnyMatrix& a, const AnyMatrix& b, const std::optional<AnyMatrix>& bias, const AnyMatrix& out,
                    ThreadScratch& scratch) {
  const Matrix<float> sums{scratch.sums, out.rows(), out.cols(), out.cols()};
  std::array<float, kBlockSize> start{};
  if (bias) bias->load_row(0, start.data());
  for (int row = 0; row < sums.rows; ++row) std::copy_n(start.begin(), sums.cols, sums.at(row));
  for (int depth = 0; depth < a.cols(); depth += kBlockDepth) {
    cpu::multiply(a.col_range(depth, kBlockDepth).as_floats(scratch.a),
                  b.row_range(depth, kBlockDepth).as_floats(scratch.b), sums, cpu::Write::kAdd);
  }
  for (int row = 0; row < sums.rows; ++row) out.store_row(row, sums.at(row));
}

// Calls `task(index, first_col, scratch)` in parallel, for each block across `count` things of `cols` columns.
template <class Task>
void for_each_block(const Site& site, int64_t count, int cols, const Task& task) {
  const int64_t across = ceil_div(cols, kBlockSize);
  cpu::parallel_for(count * across, cpu::thread_count(site.context), [&](int64_t index, int thread) {
    task(index / across, static_cast<int>(index % across) * kBlockSize,
         static_cast<ThreadScratch*>(site.scratch)[thread]);
  });
}

AnyMatrix rows_of(const TensorView& tensor, RowRange range) {
  return AnyMatrix(tensor).row_range(range.begin, range.end - range.begin);
}

// Each expert's rows, in equal slices of at most a block.
std::vector<gemm::Group> list_slices(const Groups& groups) {
  std::vector<gemm::Group> slices;
  for (int expert = 0; expert < groups.count; ++expert) {
    const auto [begin, end] = groups.owned(expert);
    if (begin == end) continue;
    const int height = ceil_div(end - begin, ceil_div(end - begin, kBlockSize));
    for (int row = begin; row < end; row += height) slices.push_back({expert, row, std::min(row + height, end)});
  }
  return slices;
}

void zero_unowned_rows(const Groups& groups, const MutableTensorView& out) {
  const int64_t row_bytes = col_count(out) * size_of(out.dtype());
  auto* bytes = static_cast<std::byte*>(out.mutable_data());
  for (int index = 0; index <= groups.count; ++index) {
    const auto [begin, end] = groups.gap(index);
    std::fill(bytes + begin * row_bytes, bytes + end * row_bytes, std::byte{});
  }
}

}  // namespace

size_t cpu_scratch_bytes(const Context& context) { return cpu::thread_count(context) * sizeof(ThreadScratch); }

void run_cpu(const Projection& product, const Site& site) {
  if (product.zeroes_unowned_rows) zero_unowned_rows(site.groups, product.out);
  const std::vector<gemm::Group> slices = list_slices(site.groups);
  for_each_block(site, std::ssize(slices), col_count(product.out), [&](int64_t index, int col, ThreadScratch& scratch) {
    const auto [expert, begin, end] = slices[index];
    std::optional<AnyMatrix> bias;
    if (product.bias) bias = AnyMatrix(*product.bias).row_range(expert, 1).col_range(col, kBlockSize);
    multiply_block(rows_of(product.x, {begin, end}),
                   AnyMatrix(product.weight, expert).row_range(col, kBlockSize).transposed(), bias,
                   rows_of(product.out, {begin, end}).col_range(col, kBlockSize), scratch);
  });
}

void run_cpu(const OuterSums& product, const Site& site) {
  const int64_t down = ceil_div(row_count(product.out), kBlockSize);
  for_each_block(
      site, site.groups.count * down, col_count(product.out), [&](int64_t index, int col, ThreadScratch& scratch) {
        const int expert = static_cast<int>(index / down);
        const int row = static_cast<int>(index % down) * kBlockSize;
        const RowRange owned = site.groups.owned(expert);
        multiply_block(rows_of(product.left, owned).col_range(row, kBlockSize).transposed(),
                       rows_of(product.right, owned).col_range(col, kBlockSize), std::nullopt,
                       AnyMatrix(product.out, expert).row_range(row, kBlockSize).col_range(col, kBlockSize), scratch);
      });
}

void run_cpu(const RowSums& sums, const Site& site) {
  for_each_block(site, site.groups.count, col_count(sums.out), [&](int64_t index, int col, ThreadScratch& scratch) {
    const int expert = static_cast<int>(index);
    const AnyMatrix x = rows_of(sums.x, site.groups.owned(expert)).col_range(col, kBlockSize);
    // The rows are summed one after another, which in fp32 would lose digits over a large group.
    std::array<double, kBlockSize> totals{};
    for (int row = 0; row < x.rows(); ++row) {
      x.load_row(row, scratch.a);
      for (int i = 0; i < x.cols(); ++i) totals[i] += scratch.a[i];
    }
    std::ranges::transform(totals, scratch.sums, [](double total) { return static_cast<float>(total); });
    AnyMatrix(sums.out).col_range(col, kBlockSize).store_row(expert, scratch.sums);
  });
}

}  // namespace arcweld::moe
