// The grouped GEMMs on either of the GPU's main loops.
#pragma once

#include "cuda/floats.cuh"
#include "gemm/epilogues/stores.cuh"
#include "moe/segments.cuh"

namespace arcweld::moe {

// A projection's tile is transposed, so a feature is one of its rows.
struct AddBias {
  static constexpr auto kOutput = gemm::Output::kTile;
  using Carry = gemm::NoCarry;

  Matrix<const void> bias;  // Null for none.
  DType dtype;

  static AddBias of(const std::optional<TensorView>& bias) {
    return bias ? AddBias{matrix_of<const void>(*bias), bias->dtype()} : AddBias{};
  }

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const gemm::Tile& tile, Accumulator& acc, Carry& /*carry*/) const {
    if (bias.data == nullptr) return;
    float own[Accumulator::kOwnRows];
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const int feature = min(tile.row + Accumulator::row(r), bias.cols - 1);
      own[r] = gpu::load_float(bias.data, dtype, tile.group.index * bias.row_stride + feature * bias.col_stride);
    }
    acc.transform([&](float sum, int r, int /*c*/) { return sum + own[r]; });
  }
};

template <gemm::Major kMajor>
using MajorTag = std::integral_constant<gemm::Major, kMajor>;

// Calls `visit(major, weight as it is stored)`.
template <class Visit>
void with_major(const TensorView& weight, const Visit& visit) {
  if (has_contiguous_rows(weight)) return visit(MajorTag<gemm::Major::kK>{}, weight);
  visit(MajorTag<gemm::Major::kMN>{}, transposed(weight));
}

// `unowned_to_zero` may be null.
template <class Mainloop, class Product, class Epilogue>
void launch_projection(const gpu::Stream& stream, const Common& common, const Product& product, int features,
                       const MutableTensorView* unowned_to_zero, const Epilogue& epilogue) {
  static_assert(Mainloop::kTileN >= kLeastSegmentRows);
  auto* schedule = static_cast<Schedule*>(common.scratch);
  list_segments(stream, common.groups, Mainloop::kTileN, schedule, unowned_to_zero);
  const gemm::Extent segment_count{Schedule::most_segments(common.groups, Mainloop::kTileN), &schedule->segment_count};
  gemm::MGroupedScheduler<Mainloop> tiles(schedule->segments(), segment_count, features, product.b.whole.cols);
  // Waiting pays where segments share a weight, and drift by more than L2 holds.
  constexpr int kLockstepK = 16384;
  if (tiles.k_size >= kLockstepK && common.groups.rows > int64_t{common.groups.count} * Mainloop::kTileN) {
    tiles.finished_jobs = &schedule->finished_jobs;
  }
  Mainloop::launch(stream, &schedule->job_claims, product, tiles, epilogue);
}

template <class Mainloop, class T>
void launch(const gpu::Stream& stream, const Projection& product, const Common& common) {
  with_major(product.weight, [&]<gemm::Major kMajor>(MajorTag<kMajor>, const TensorView& stored) {
    const gemm::MGroupedGemm<T, kMajor> operands{
        stack_of<const T>(stored), {matrix_of<const T>(product.x)}, {matrix_of<T>(product.out)}};
    launch_projection<Mainloop>(stream, common, operands, col_count(product.out),
                                product.zeroes_unowned_rows ? &product.out : nullptr, AddBias::of(product.bias));
  });
}

template <class Mainloop, class Product>
void launch_outer_sums(const gpu::Stream& stream, const Common& common, const Product& product) {
  unsigned* job_claims = &static_cast<Schedule*>(common.scratch)->job_claims;
  stream.zero(job_claims, sizeof(unsigned));
  Mainloop::launch(stream, job_claims, product,
                   gemm::KGroupedScheduler<Mainloop, Groups>(common.groups, product.a.whole.cols, product.b.whole.cols),
                   gemm::Store{});
}

template <class Mainloop, class T>
void launch(const gpu::Stream& stream, const OuterSums& product, const Common& common) {
  launch_outer_sums<Mainloop>(
      stream, common,
      gemm::KGroupedGemm<T>{
          {matrix_of<const T>(product.left.matrix)}, {matrix_of<const T>(product.right)}, stack_of<T>(product.out)});
}

}  // namespace arcweld::moe
