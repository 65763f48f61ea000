#include "moe/products.h"

#include "arcweld/layer/pointwise.h"

namespace arcweld::moe {
namespace {

constexpr int kTmaElements = 8;  // TMA addresses in steps of 16 bytes.

size_t scratch_bytes(const Groups& groups, const Site& site) {
  if constexpr (kHasCuda) {
    if (!site.is_cpu()) return gpu_scratch_bytes(groups);
  }
  return cpu_scratch_bytes(site.context);
}

// `matrix` is contiguous.
MutableTensorView reshaped(const MutableTensorView& matrix, int64_t rows, int cols) {
  return {matrix.mutable_data(), matrix.dtype(), {rows, cols}, matrix.device()};
}

}  // namespace

Products::Products(const Groups& groups, Device device, const Context& context, Arena& arena)
    : site_(Site::of(device, context)),
      common_{groups, arena.take<std::byte>(static_cast<int64_t>(scratch_bytes(groups, site_)))} {}

bool Products::suits_hopper(const TensorView& tensor) const {
  if (!site_.is_hopper() || size_of(tensor.dtype()) != 2 || tensor.numel() == 0) return false;
  const auto [data, rows, cols, row_stride, col_stride] = matrix_of<const void>(tensor);
  constexpr int64_t kMostStride = int64_t{1} << 32;
  const int64_t plane_stride = tensor.rank() == 3 ? stack_of<const void>(tensor).stride : row_stride;
  return is_aligned(data, 16) && col_stride == 1 && row_stride >= cols && row_stride <= kMostStride &&
         row_stride % kTmaElements == 0 && plane_stride > 0 && plane_stride % kTmaElements == 0;
}

bool Products::suits_hopper_either_way(const TensorView& weight) const {
  return suits_hopper(has_contiguous_rows(weight) ? weight : transposed(weight));
}

bool Products::fuses(const TensorView& weight, int inner, const std::optional<TensorView>& projected) const {
  return suits_hopper_either_way(weight) && common_.groups.rows > 0 &&
         (row_count(weight) | col_count(weight) | inner) % kTmaElements == 0 &&
         (!projected || is_aligned(projected->data(), 16));
}

std::optional<TensorView> Products::gatherable(const TensorView& tokens, const TensorView& out) const {
  const Rows rows = Rows::of_vectors(tokens);
  const TensorView matrix(rows.data, rows.dtype, {rows.count, rows.width}, {rows.strides[0], rows.column_stride},
                          tokens.device());
  constexpr int64_t kStrideLimit = int64_t{1} << 31;
  if (rows.rank > 1 || rows.strides[0] >= kStrideLimit || !suits_hopper(matrix) || !suits_hopper_either_way(out))
    return std::nullopt;
  return matrix;
}

std::optional<MutableTensorView> Products::take_aligned_twin(Arena& arena, const TensorView& rows,
                                                             const TensorView& weight) const {
  if (suits_hopper(rows) || !suits_hopper_either_way(weight) || col_count(rows) % kTmaElements != 0) return {};
  return take_matrix(arena, rows, row_count(rows), col_count(rows));
}

void Products::run(const Projection& product) const {
  if constexpr (kHasHopper) {
    if (suits_hopper(product.x) && suits_hopper_either_way(product.weight) && suits_hopper(product.out)) {
      return run_hopper(product, common_, site_);
    }
  }
  if (product.out.numel() > 0) site_.run(product, common_);
}

void Products::run(const GatedProjection& product) const {
  if constexpr (kHasHopper) {
    if (fuses(product.gate_up, col_count(product.activated), product.projected))
      return run_hopper(product, common_, site_);
  }
  const MutableTensorView& projected = product.projected.value();  // NOLINT(bugprone-unchecked-optional-access)
  run(Projection{
      .x = product.x, .weight = product.gate_up, .bias = product.bias, .out = projected, .zeroes_unowned_rows = true});
  const int width = product.interleaved ? 1 : col_count(product.activated);
  const int64_t rows = product.interleaved ? product.activated.numel() : row_count(product.activated);
  gated_activation(reshaped(projected, rows, 2 * width), std::nullopt, product.kind,
                   reshaped(product.activated, rows, width), site_.context);
}

void Products::run([[maybe_unused]] const GateProjectionBackward& product) const {
  if constexpr (kHasHopper) run_hopper(product, common_, site_);
}

void Products::run([[maybe_unused]] const RowSources& list) const {
  if constexpr (kHasHopper) run_hopper(list, site_);
}

void Products::run(const OuterSums& product) const {
  if constexpr (kHasHopper) {
    if (product.left.sources != nullptr) return run_hopper(product, common_, site_);
  }
  const OuterSums by_rows = has_contiguous_rows(product.out)
                                ? product
                                : OuterSums{{product.right}, product.left.matrix, transposed(product.out)};
  if constexpr (kHasHopper) {
    // A store of a narrower row would spill into the padding after it.
    if (suits_hopper(by_rows.left.matrix) && suits_hopper(by_rows.right) && suits_hopper(by_rows.out) &&
        col_count(by_rows.out) % kTmaElements == 0) {
      return run_hopper(by_rows, common_, site_);
    }
  }
  if (by_rows.out.numel() > 0) site_.run(by_rows, common_);
}

void Products::run(const RowSums& sums) const {
  if (sums.out.numel() > 0) site_.run(sums, common_);
}

}  // namespace arcweld::moe
