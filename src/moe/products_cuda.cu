// The grouped GEMMs on the portable mainloop.
#include "gemm/portable/mainloop.cuh"
#include "moe/products_gpu.cuh"

namespace arcweld::moe {
namespace {

template <class Product>
void run(const Product& product, const Common& common, const Site& site) {
  const gpu::Stream stream(site.portable());
  gpu::with_float_type(product.out.dtype(),
                       [&]<class T>(T) { launch<gemm::PortableMainloop, T>(stream, product, common); });
}

}  // namespace

void run_cuda(const Projection& product, const Common& common, const Site& site) { run(product, common, site); }
void run_cuda(const OuterSums& product, const Common& common, const Site& site) { run(product, common, site); }

}  // namespace arcweld::moe
