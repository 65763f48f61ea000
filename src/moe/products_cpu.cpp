// The grouped products on the CPU, in fp32.
//
// Each task owns one block of one expert's result, and no sum crosses tasks: the bits don't depend on the number of
// threads.
#include <algorithm>
#include <array>
#include <vector>

#include "core/cpu.h"
#include "gemm/cpu/multiply.h"
#include "moe/products.h"

namespace arcweld::moe {
namespace {

constexpr int kBlockRows = 256;
constexpr int kBlockCols = 256;
constexpr int kBlockK = 1024;

struct ThreadScratch {
  float a[kBlockRows * kBlockK];
  float b[kBlockCols * kBlockK];
  float sums[kBlockRows * kBlockCols];
};

// A `cpu::Plane` with its sizes.
struct AnyMatrix {
  static AnyMatrix of(const TensorView& tensor, int expert = 0) {
    const Matrix<const std::byte> layout = matrix_of<const std::byte>(tensor);
    const int64_t offset = tensor.rank() == 3 ? expert * tensor.strides()[0] * size_of(tensor.dtype()) : 0;
    return {{layout.data + offset, tensor.dtype(), {layout.row_stride, layout.col_stride}}, layout.rows, layout.cols};
  }

  [[nodiscard]] AnyMatrix transposed() const { return {plane.transposed(), cols, rows}; }

  // At most `count` rows.
  [[nodiscard]] AnyMatrix row_range(int first, int count) const {
    return {plane.from(first, 0), std::min(count, rows - first), cols};
  }
  [[nodiscard]] AnyMatrix col_range(int first, int count) const {
    return transposed().row_range(first, count).transposed();
  }

  // To and from contiguous floats.
  void load(float* values) const { cpu::convert(plane, cpu::floats(values, cols), rows, cols); }
  void store(float* values) const { cpu::convert(cpu::floats(values, cols), plane, rows, cols); }

  // Where it lies if it is fp32 already, or else in `room`.
  [[nodiscard]] Matrix<const float> as_floats(float* room) const {
    const bool by_columns = plane.strides[0] == 1 && plane.column_stride() != 1;
    return by_columns ? transposed().rows_as_floats(room).transposed() : rows_as_floats(room);
  }

  cpu::Plane plane;
  int rows;
  int cols;

 private:
  [[nodiscard]] Matrix<const float> rows_as_floats(float* room) const {
    if (cpu::has_float_rows(plane) && plane.strides[0] >= cols) {
      return {static_cast<const float*>(plane.data), rows, cols, plane.strides[0]};
    }
    load(room);
    return {room, rows, cols, cols};
  }
};

// out = a * b, plus a row of `bias` if there is one. `out` is at most a block.
void multiply_block(const AnyMatrix& a, const AnyMatrix& b, const std::optional<AnyMatrix>& bias, const AnyMatrix& out,
                    ThreadScratch& scratch) {
  const Matrix<float> sums{scratch.sums, out.rows, out.cols, out.cols};
  std::array<float, kBlockCols> start{};
  if (bias) bias->load(start.data());
  for (int row = 0; row < sums.rows; ++row) std::copy_n(start.begin(), sums.cols, sums.at(row));
  static_assert(cpu::kRunK % kBlockK == 0);
  cpu::sum_in_runs(a.cols, sums, [&](int first, int count) {
    for (int depth = first; depth < first + count; depth += kBlockK) {
      cpu::multiply(a.col_range(depth, kBlockK).as_floats(scratch.a), b.row_range(depth, kBlockK).as_floats(scratch.b),
                    sums, cpu::Write::kAdd);
    }
  });
  out.store(sums.data);
}

// Calls `task(index, first_col, scratch)` in parallel, for each block across `count` things of `cols` columns.
template <class Task>
void for_each_block(const Common& common, const Context& context, int64_t count, int cols, const Task& task) {
  const int64_t across = ceil_div(cols, kBlockCols);
  cpu::parallel_for(count * across, cpu::thread_count(context), [&](int64_t index, int thread) {
    task(index / across, static_cast<int>(index % across) * kBlockCols,
         static_cast<ThreadScratch*>(common.scratch)[thread]);
  });
}

AnyMatrix rows_of(const TensorView& tensor, RowRange range) {
  return AnyMatrix::of(tensor).row_range(range.begin, range.end - range.begin);
}

// Each expert's rows, in equal segments of at most a block.
std::vector<gemm::Group> list_segments(const Groups& groups) {
  std::vector<gemm::Group> segments;
  for (int expert = 0; expert < groups.count; ++expert) {
    const auto [begin, end] = groups.owned(expert);
    if (begin == end) continue;
    const int height = ceil_div(end - begin, ceil_div(end - begin, kBlockRows));
    for (int row = begin; row < end; row += height) segments.push_back({expert, row, std::min(row + height, end)});
  }
  return segments;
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

void run_cpu(const Projection& product, const Common& common, const Context& context) {
  if (product.zeroes_unowned_rows) zero_unowned_rows(common.groups, product.out);
  const std::vector<gemm::Group> segments = list_segments(common.groups);
  const auto task = [&](int64_t index, int col, ThreadScratch& scratch) {
    const auto [expert, begin, end] = segments[index];
    std::optional<AnyMatrix> bias;
    if (product.bias) bias = AnyMatrix::of(*product.bias).row_range(expert, 1).col_range(col, kBlockCols);
    multiply_block(rows_of(product.x, {begin, end}),
                   AnyMatrix::of(product.weight, expert).row_range(col, kBlockCols).transposed(), bias,
                   rows_of(product.out, {begin, end}).col_range(col, kBlockCols), scratch);
  };
  for_each_block(common, context, std::ssize(segments), col_count(product.out), task);
}

void run_cpu(const OuterSums& product, const Common& common, const Context& context) {
  const int64_t down = ceil_div(row_count(product.out), kBlockRows);
  const auto task = [&](int64_t index, int col, ThreadScratch& scratch) {
    const int expert = static_cast<int>(index / down);
    const int row = static_cast<int>(index % down) * kBlockRows;
    const RowRange owned = common.groups.owned(expert);
    multiply_block(rows_of(product.left.matrix, owned).col_range(row, kBlockRows).transposed(),
                   rows_of(product.right, owned).col_range(col, kBlockCols), std::nullopt,
                   AnyMatrix::of(product.out, expert).row_range(row, kBlockRows).col_range(col, kBlockCols), scratch);
  };
  for_each_block(common, context, common.groups.count * down, col_count(product.out), task);
}

void run_cpu(const RowSums& sums, const Common& common, const Context& context) {
  const auto task = [&](int64_t index, int col, ThreadScratch& scratch) {
    const int expert = static_cast<int>(index);
    const RowRange owned = common.groups.owned(expert);
    const AnyMatrix x = rows_of(sums.x, owned).col_range(col, kBlockCols);
    // The rows are summed one after another, which in fp32 would lose digits over a large group.
    std::array<double, kBlockCols> totals{};
    for (int row = 0; row < x.rows; ++row) {
      x.row_range(row, 1).load(scratch.a);
      const double weight = sums.weights == nullptr ? 1 : sums.weights[owned.begin + row];
      for (int i = 0; i < x.cols; ++i) totals[i] += weight * scratch.a[i];
    }
    std::ranges::transform(totals, scratch.sums, [](double total) { return static_cast<float>(total); });
    AnyMatrix::of(sums.out).col_range(col, kBlockCols).row_range(expert, 1).store(scratch.sums);
  };
  for_each_block(common, context, common.groups.count, col_count(sums.out), task);
}

}  // namespace arcweld::moe
