// The plain grouped GEMMs on Hopper's mainloop.
#include "gemm/sm90/mainloop.cuh"
#include "moe/products_gpu.cuh"

namespace arcweld::moe {
namespace {

using Mainloop = gemm::CooperativeMainloop;

// `out` may have either layout, since the gathered rows must be A: a cluster shares B, and only TMA multicasts.
template <class T>
void launch_gathered(const gpu::Stream& stream, const OuterSums& product, const Common& common) {
  const auto launch = [&]<bool kIsTransposed>(std::bool_constant<kIsTransposed>, const TensorView& stored) {
    launch_outer_sums<Mainloop>(stream, common,
                                gemm::KGroupedGemm<T, gemm::Gathered<const T>, kIsTransposed>{
                                    {matrix_of<const T>(product.left.matrix), product.left.sources},
                                    {matrix_of<const T>(product.right)},
                                    stack_of<T>(stored)});
  };
  if (has_contiguous_rows(product.out)) return launch(std::false_type{}, product.out);
  launch(std::true_type{}, transposed(product.out));
}

}  // namespace

void run_hopper(const Projection& product, const Common& common, const Site& site) {
  gpu::with_16_bit_type(product.x.dtype(),
                        [&]<class T>(T) { launch<Mainloop, T>(gpu::Stream(site), product, common); });
}

void run_hopper(const OuterSums& product, const Common& common, const Site& site) {
  gpu::with_16_bit_type(product.out.dtype(), [&]<class T>(T) {
    if (product.left.sources != nullptr) return launch_gathered<T>(gpu::Stream(site), product, common);
    launch<Mainloop, T>(gpu::Stream(site), product, common);
  });
}

}  // namespace arcweld::moe
