// The grouped products on Hopper's main loop.
#include "core/activation.h"
#include "cuda/pack.cuh"
#include "gemm/sm90_mainloop.cuh"
#include "moe/products_gpu.cuh"

namespace arcweld::moe {
namespace {

using Loop = gemm::CooperativeLoop;

// The gate and up weights are interleaved, so a block's two consumers hold the gate and the up of the same 64 features.
// They meet in the staging memory, rounded as backward will see them. There a thread owns 8 features of a row.
template <class T>
struct Gate : gemm::Store {
  using Box = gemm::sm90::ConsumerStaging::Box;
  using Sides = gemm::Interleaved<gemm::Ragged<T>>;
  static constexpr int kSize = gpu::kVectorSize<T>;
  using Pack = gpu::Pack<T, kSize>;

  Matrix<T> activated;
  Activation kind;
  bool stores_sums;

  ARCWELD_DEVICE void read_staged(const gemm::Tile& tile, int first_row, Box& gates, Box& ups) const {
    constexpr int kReaders = gemm::sm90::kConsumers * gpu::kWarpgroupSize;
    const int reader = gpu::thread_index() % kReaders;
    const int unit = reader % Box::kUnitsPerRow;
    const int feature = Sides::strip_start_in_side(tile.row) + unit * kSize;
    if (feature >= activated.cols) return;
    const int rows = min(Box::kRows, tile.group.rows() - first_row);
#pragma unroll 1
    for (int row = reader / Box::kUnitsPerRow; row < rows; row += kReaders / Box::kUnitsPerRow) {
      const auto gate = std::bit_cast<Pack>(gates.at(row, unit));
      const auto up = std::bit_cast<Pack>(ups.at(row, unit));
      float values[kSize];
      with_activation(kind, [&]<Activation kKind>(ActivationTag<kKind>) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) values[i] = activate<kKind>(gate[i]) * up[i];
      });
      *reinterpret_cast<Pack*>(activated.at(tile.group.begin + first_row + row, feature)) = Pack::rounded(values);
    }
  }
};

template <class Loop, class T>
void launch(const gpu::Stream& stream, const GatedProjection& product, const Common& common) {
  const int width = col_count(product.activated);
  with_major(product.gate_up, [&]<gemm::Major kMajor>(MajorTag<kMajor>, const TensorView& stored) {
    gemm::Projection<T, kMajor, gemm::Interleaved<gemm::Stack<const T>>, typename Gate<T>::Sides> operands{
        .b = {matrix_of<const T>(product.x)}};
    for (int side = 0; side < 2; ++side) {
      auto& weight = operands.a.sides[side] = stack_of<const T>(stored);
      weight.first = kMajor == gemm::Major::kDepth ? weight.first.row_range(side * width, width)
                                                   : weight.first.col_range(side * width, width);
      if (product.projected)
        operands.out.sides[side] = {matrix_of<T>(*product.projected).col_range(side * width, width)};
    }
    launch_projection<Loop>(stream, common, operands, Gate<T>::Sides::rows_for(width),
                            product.projected ? &*product.projected : nullptr,
                            Gate<T>{{}, matrix_of<T>(product.activated), product.kind, product.projected.has_value()});
  });
}

template <class Product>
void run(const Product& product, DType dtype, const Common& common, const Site& site) {
  const gpu::Stream stream(site);
  gpu::with_16_bit_type(dtype, [&]<class T>(T) { launch<Loop, T>(stream, product, common); });
}

}  // namespace

void run_hopper(const Projection& product, const Common& common, const Site& site) {
  run(product, product.x.dtype(), common, site);
}
void run_hopper(const GatedProjection& product, const Common& common, const Site& site) {
  run(product, product.x.dtype(), common, site);
}
void run_hopper(const OuterSums& product, const Common& common, const Site& site) {
  run(product, product.out.dtype(), common, site);
}

}  // namespace arcweld::moe
