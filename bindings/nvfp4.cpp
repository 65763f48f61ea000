#include "arcweld/decode/nvfp4.h"

#include "call.h"

namespace arcweld::binding {
namespace {

Nvfp4Options options(const Call& call) {
  using enum Nvfp4Rounding;
  return {.global_scale = call.optional_tensor("global_scale"),
          .rounding = call.choice<Nvfp4Rounding>("rounding", {{"nearest", kNearest}, {"flashrt", kFlashRt}})};
}

Nvfp4Outputs outputs(const Call& call) { return {.packed = call.tensor("packed"), .scales = call.tensor("scales")}; }

void silu_mul(Call& call) {
  silu_mul_nvfp4(call.tensor("gate"), call.optional_tensor("up"), options(call), outputs(call), call.context());
}

void quantize(Call& call) { nvfp4_quantize(call.tensor("x"), options(call), outputs(call), call.context()); }

void dequantize(Call& call) {
  nvfp4_dequantize(call.tensor("packed"), call.tensor("scales"), call.optional_tensor("global_scale"),
                   call.tensor("out"), call.context());
}

const Exports kExports{{"silu_mul_nvfp4", silu_mul}, {"nvfp4_quantize", quantize}, {"nvfp4_dequantize", dequantize}};

}  // namespace
}  // namespace arcweld::binding
