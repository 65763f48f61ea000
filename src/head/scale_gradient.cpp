#include "head/scale_gradient.h"

#include <vector>

#include "arcweld/head.h"
#include "core/checks.h"
#include "core/cpu.h"
#include "softmax/math.h"

namespace arcweld {

void head::run_cpu(const Scaling& scaling, const Context& context) {
  const int64_t width = scaling.width;
  cpu::parallel_ranges(scaling.upstream.count, width, context, [&](int64_t first, int64_t end) {
    std::vector<float> scaled(width);
    for (int64_t row = first; row < end; ++row) {
      const float upstream = *scaling.upstream.row<float>(row);
      for (int64_t i = 0; i < width; ++i) scaled[i] = softmax::weighed(upstream, scaling.unit[row * width + i]);
      cpu::store_floats(scaled.data(), width, scaling.gradient.data, scaling.gradient.dtype, row * width);
    }
  });
}

void scale_gradient(const TensorView& unit, const TensorView& upstream, const MutableTensorView& gradient,
                    const Context& context) {
  Checks check("scale_gradient");
  check.tensor("unit", unit).dtype({DType::kFloat32}).shape({"...", "H"}).contiguous();
  check.tensor("upstream", upstream).dtype({DType::kFloat32}).shape({"..."});
  check.tensor("gradient", gradient).floating().shape({"...", "H"}).contiguous();
  const head::Scaling scaling{static_cast<const float*>(unit.data()),
                              Rows::of_scalars(upstream),
                              Rows::of_vectors(unit).width,
                              {gradient.mutable_data(), gradient.dtype()}};
  if (scaling.width > 0) Site::of(unit.device(), context).run(scaling);
}

}  // namespace arcweld
