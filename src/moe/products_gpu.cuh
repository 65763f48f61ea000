// The grouped products on either of the GPU's main loops.
#pragma once

#include "cuda/floats.cuh"
#include "gemm/epilogues.cuh"
#include "moe/slices.cuh"

namespace arcweld::moe {

// A projection's tile is transposed, so a feature is one of its rows.
struct AddBias {
  static constexpr bool kStoresTile = true;
  using Carry = gemm::NoCarry;

  Matrix<const void> bias;  // Null for none.
  DType dtype;

  static AddBias of(const std::optional<TensorView>& bias) {
    return bias ? AddBias{matrix_of<const void>(*bias), bias->dtype()} : AddBias{};
  }

  template <class Fragment>
  ARCWELD_DEVICE void operator()(const gemm::Tile& tile, Fragment& sums, Carry& /*carry*/) const {
    if (bias.data == nullptr) return;
    float own[Fragment::kOwnRows];
#pragma unroll
    for (int r = 0; r < Fragment::kOwnRows; ++r) {
      const int feature = min(tile.row + Fragment::row(r), bias.cols - 1);
      own[r] = gpu::load_float(bias.data, dtype, tile.group.index * bias.row_stride + feature * bias.col_stride);
    }
    sums.transform([&](float sum, int r, int /*c*/) { return sum + own[r]; });
  }
};

template <gemm::Major kMajor>
using MajorTag = std::integral_constant<gemm::Major, kMajor>;

// Calls `visit(major, weight as it is stored)`.
template <class Visit>
void with_major(const TensorView& weight, const Visit& visit) {
  if (has_contiguous_rows(weight)) return visit(MajorTag<gemm::Major::kDepth>{}, weight);
  visit(MajorTag<gemm::Major::kOuter>{}, transposed(weight));
}

// `unowned_to_zero` may be null.
template <class Loop, class Product, class Epilogue>
void launch_projection(const gpu::Stream& stream, const Common& common, const Product& product, int features,
                       const MutableTensorView* unowned_to_zero, const Epilogue& epilogue) {
  static_assert(Loop::kCols >= kLeastSliceRows);
  auto* schedule = static_cast<Schedule*>(common.scratch);
  list_slices(stream, common.groups, Loop::kCols, schedule, unowned_to_zero);
  const gemm::Extent slice_count{Schedule::most_slices(common.groups, Loop::kCols), &schedule->slice_count};
  gemm::ProjectionScheduler<Loop> tiles(schedule->slices(), slice_count, features, product.b.whole.cols);
  // Waiting pays where slices share a weight, and drift by more than L2 holds.
  constexpr int kLockstepDepth = 16384;
  if (tiles.depth >= kLockstepDepth && common.groups.rows > int64_t{common.groups.count} * Loop::kCols) {
    tiles.finished_jobs = &schedule->finished_jobs;
  }
  Loop::launch(stream, &schedule->job_claims, product, tiles, epilogue);
}

template <class Loop, class T>
void launch(const gpu::Stream& stream, const Projection& product, const Common& common) {
  with_major(product.weight, [&]<gemm::Major kMajor>(MajorTag<kMajor>, const TensorView& stored) {
    const gemm::Projection<T, kMajor> operands{
        stack_of<const T>(stored), {matrix_of<const T>(product.x)}, {matrix_of<T>(product.out)}};
    launch_projection<Loop>(stream, common, operands, col_count(product.out),
                            product.zeroes_unowned_rows ? &product.out : nullptr, AddBias::of(product.bias));
  });
}

template <class Loop, class T>
void launch(const gpu::Stream& stream, const OuterSums& product, const Common& common) {
  unsigned* job_claims = &static_cast<Schedule*>(common.scratch)->job_claims;
  stream.zero(job_claims, sizeof(unsigned));
  const gemm::OuterSums<T> operands{
      {matrix_of<const T>(product.left)}, {matrix_of<const T>(product.right)}, stack_of<T>(product.out)};
  Loop::launch(stream, job_claims, operands,
               gemm::OuterSumScheduler<Loop, Groups>(common.groups, row_count(product.out), col_count(product.out)),
               gemm::Store{});
}

}  // namespace arcweld::moe
