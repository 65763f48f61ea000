// The experts' first projection, with the gated activation as its epilogue.
#include "core/gating.h"
#include "cuda/pairs.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "moe/products_gpu.cuh"

namespace arcweld::moe {
namespace {

// A block's two consumers hold the gate and the up of the same 64 features: one has the gates and the other the ups or,
// if those alternate in the weight, each has 32 pairs.
// They meet in the staging memory, rounded as backward will see them. In a pass, a thread owns 8 features of one row.
template <class T>
struct Gate {
  static constexpr auto kOutput = gemm::Output::kStaged;
  using Carry = gemm::NoCarry;
  using Staging = gemm::sm90::ConsumerStaging;
  using Box = Staging::Box;
  using Sides = gemm::Interleaved<gemm::Ragged<T>>;
  static constexpr int kSize = gpu::kVectorSize<T>;
  using Pack = gpu::Pack<T, kSize>;
  static constexpr int kRowsPerPass = Staging::kReaders / Box::kUnitsPerRow;
  static constexpr int kPasses = Box::kRows / kRowsPerPass;

  Matrix<T> activated;
  AddBias add_bias;
  Gating gating;
  bool interleaved;
  bool stores_tile;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(gemm::Tile tile, Accumulator& acc, Carry& carry) const {
    if (!interleaved) tile.row = Sides::side_of(tile.row) * activated.cols + Sides::strip_start_in_side(tile.row);
    add_bias(tile, acc, carry);
  }

  ARCWELD_DEVICE static gemm::sm90::NoInputs load(const gemm::Tile& /*tile*/, int /*first_row*/, int /*pass*/) {
    return {};
  }

  ARCWELD_DEVICE void read_staged(const gemm::Tile& tile, int first_row, int pass, Staging::Boxes& boxes,
                                  gemm::sm90::NoInputs /*inputs*/) const {
    const int unit = Staging::reader() % Box::kUnitsPerRow;
    const int row = pass * kRowsPerPass + Staging::reader() / Box::kUnitsPerRow;
    const int feature = Sides::strip_start_in_side(tile.row) + unit * kSize;
    if (feature >= activated.cols || first_row + row >= tile.group.rows()) return;
    Pack gate;
    Pack up;
    if (interleaved) {
      Box& box = boxes[2 * unit / Box::kUnitsPerRow];
      gate = std::bit_cast<Pack>(box.at(row, 2 * unit % Box::kUnitsPerRow));
      up = std::bit_cast<Pack>(box.at(row, 2 * unit % Box::kUnitsPerRow + 1));
      gpu::unzip(gate, up);
    } else {
      gate = std::bit_cast<Pack>(boxes[0].at(row, unit));
      up = std::bit_cast<Pack>(boxes[1].at(row, unit));
    }
    float values[kSize];
    with_gating(gating, [&](const auto& kind) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = gated(kind, gate[i], up[i]);
    });
    *reinterpret_cast<Pack*>(activated.at(tile.group.begin + first_row + row, feature)) = Pack::rounded(values);
  }
};

template <class T, gemm::Major kMajor>
void launch(const gpu::Stream& stream, const GatedProjection& product, const TensorView& stored, const Common& common) {
  using Sides = Gate<T>::Sides;
  const int width = col_count(product.activated);
  gemm::MGroupedGemm<T, kMajor, gemm::Interleaved<gemm::Stack<const T>>, Sides> operands{
      .b = {matrix_of<const T>(product.x)}};
  operands.a.is_one = operands.out.is_one = product.interleaved;
  for (int side = 0; side < 2; ++side) {
    const int first = product.interleaved ? 0 : side * width;
    const int count = product.interleaved ? 2 * width : width;
    auto& weight = operands.a.sides[side] = stack_of<const T>(stored);
    weight.first =
        kMajor == gemm::Major::kK ? weight.first.row_range(first, count) : weight.first.col_range(first, count);
    if (product.projected) operands.out.sides[side] = {matrix_of<T>(*product.projected).col_range(first, count)};
  }
  launch_projection<gemm::CooperativeMainloop>(
      stream, common, operands, Sides::rows_for(width), product.projected ? &*product.projected : nullptr,
      Gate<T>{matrix_of<T>(product.activated), AddBias::of(product.bias), gating_of(product.kind), product.interleaved,
              product.projected.has_value()});
}

}  // namespace

void run_hopper(const GatedProjection& product, const Common& common, const Site& site) {
  gpu::with_16_bit_type(product.gate_up.dtype(), [&]<class T>(T) {
    with_major(product.gate_up, [&]<gemm::Major kMajor>(MajorTag<kMajor>, const TensorView& stored) {
      launch<T, kMajor>(gpu::Stream(site), product, stored, common);
    });
  });
}

}  // namespace arcweld::moe
