// The down projection's backward, with `GateBackward` as its epilogue.
#include "cuda/reduce.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "moe/gate_backward.cuh"
#include "moe/products_gpu.cuh"

namespace arcweld::moe {
namespace {

static_assert(kFeaturesPerTerm == gemm::sm90::kBlockRows);

// A block has the activation's gradient for 128 features. In a pass, half a warp owns one row of them, and its term of
// the router weight's gradient.
template <class T>
struct DifferentiateGate {
  static constexpr auto kOutput = gemm::Output::kStaged;
  static constexpr bool stores_tile = false;  // NOLINT(readability-identifier-naming): `ReadsStaging` names it.
  using Carry = gemm::NoCarry;
  using Staging = gemm::sm90::ConsumerStaging;
  using Box = Staging::Box;
  static constexpr int kSize = gpu::kVectorSize<T>;
  static constexpr int kLanesPerRow = kFeaturesPerTerm / kSize;
  static constexpr int kRowsPerPass = Staging::kReaders / kLanesPerRow;
  static constexpr int kPasses = Box::kRows / kRowsPerPass;

  struct Inputs {
    GatePack<T, kSize>::Projected projected;
    float weight;
  };

  GateBackward step;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const gemm::Tile& /*tile*/, Accumulator& /*acc*/, Carry& /*carry*/) const {}

  // A thread that has nothing to do reads at the edge, since a branch would make the warp wait here.
  [[nodiscard]] ARCWELD_DEVICE Inputs load(const gemm::Tile& tile, int first_row, int pass) const {
    const int row = min(tile.group.begin + first_row + row_of(pass), tile.group.end - 1);
    const int col = min(col_of(tile), step.width / kSize - 1);
    return {GatePack<T, kSize>(step, row, col).load_projected(), step.row_weights[row]};
  }

  ARCWELD_DEVICE void read_staged(const gemm::Tile& tile, int first_row, int pass, Staging::Boxes& boxes,
                                  const Inputs& inputs) const {
    const int row = tile.group.begin + first_row + row_of(pass);
    const int col = col_of(tile);
    const bool is_live = row < tile.group.end && col * kSize < step.width;
    float term = 0;
    if (is_live) {
      const auto upstream = std::bit_cast<gpu::Pack<T, kSize>>(
          boxes[unit() / Box::kUnitsPerRow].at(row_of(pass), unit() % Box::kUnitsPerRow));
      GatePack<T, kSize>(step, row, col).differentiate(inputs.projected, upstream, inputs.weight, term);
    }
    if (step.weight_terms.data == nullptr) return;
    gpu::butterfly_inwards<kLanesPerRow>([&](gpu::Peer peer) { term += peer(term); });
    if (is_live && unit() == 0) *step.weight_terms.at(row, col / kLanesPerRow) = term;
  }

 private:
  ARCWELD_DEVICE static int unit() { return gpu::lane_index() % kLanesPerRow; }
  ARCWELD_DEVICE static int row_of(int pass) { return pass * kRowsPerPass + Staging::reader() / kLanesPerRow; }
  ARCWELD_DEVICE static int col_of(const gemm::Tile& tile) {
    return static_cast<int>(static_cast<unsigned>(tile.row) / kFeaturesPerTerm * kLanesPerRow) + unit();
  }
};

}  // namespace

void run_hopper(const GateProjectionBackward& product, const Common& common, const Site& site) {
  gpu::with_16_bit_type(product.step.dtype, [&]<class T>(T) {
    with_major(transposed(product.down), [&]<gemm::Major kMajor>(MajorTag<kMajor>, const TensorView& stored) {
      const gemm::MGroupedGemm<T, kMajor> operands{.a = stack_of<const T>(stored),
                                                   .b = {matrix_of<const T>(product.grad_out)}};
      launch_projection<gemm::CooperativeMainloop>(gpu::Stream(site), common, operands, product.step.width, nullptr,
                                                   DifferentiateGate<T>{product.step});
    });
  });
}

}  // namespace arcweld::moe
