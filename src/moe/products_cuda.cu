// The grouped products on the portable main loop.
#include "gemm/portable_mainloop.cuh"
#include "moe/products_gpu.cuh"

namespace arcweld::moe {
namespace {

template <class Product>
void run(const Product& product, const Site& site) {
  const gpu::Stream stream(site.device, site.context, false);
  gpu::with_float_type(product.out.dtype(), [&]<class T>(T) { launch<gemm::PortableLoop, T>(stream, product, site); });
}

}  // namespace

void run_portable(const Projection& product, const Site& site) { run(product, site); }
void run_portable(const OuterSums& product, const Site& site) { run(product, site); }

}  // namespace arcweld::moe
