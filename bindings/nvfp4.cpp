#include "arcweld/decode/nvfp4.h"

#include <string>

#include <tvm/ffi/string.h>

#include "convert.h"

namespace arcweld::binding {
namespace {

using tvm::ffi::String;

Nvfp4Rounding to_rounding(std::string_view op, const String& name) {
  if (name == "nearest") return Nvfp4Rounding::kNearest;
  if (name == "flashrt") return Nvfp4Rounding::kFlashRt;
  throw ValueError(std::string(op) + ": rounding must be 'nearest' or 'flashrt', but is '" + std::string(name) + "'");
}

void silu_mul_nvfp4(int threads, bool force_portable, Tensor gate, OptionalTensor up, OptionalTensor global_scale,
                    const String& rounding, Tensor packed, Tensor scales) {
  constexpr std::string_view kOp = "silu_mul_nvfp4";
  const Arguments args(kOp);
  const TensorView input = args.view("gate", gate);
  arcweld::silu_mul_nvfp4(input, args.view("up", up),
                          {args.view("global_scale", global_scale), to_rounding(kOp, rounding)},
                          {args.view("packed", packed), args.view("scales", scales)},
                          make_context(input.device(), threads, force_portable));
}

void nvfp4_quantize(int threads, bool force_portable, Tensor x, OptionalTensor global_scale, const String& rounding,
                    Tensor packed, Tensor scales) {
  constexpr std::string_view kOp = "nvfp4_quantize";
  const Arguments args(kOp);
  const TensorView input = args.view("x", x);
  arcweld::nvfp4_quantize(input, {args.view("global_scale", global_scale), to_rounding(kOp, rounding)},
                          {args.view("packed", packed), args.view("scales", scales)},
                          make_context(input.device(), threads, force_portable));
}

void nvfp4_dequantize(int threads, bool force_portable, Tensor packed, Tensor scales, OptionalTensor global_scale,
                      Tensor out) {
  const Arguments args("nvfp4_dequantize");
  const TensorView input = args.view("packed", packed);
  arcweld::nvfp4_dequantize(input, args.view("scales", scales), args.view("global_scale", global_scale),
                            args.view("out", out), make_context(input.device(), threads, force_portable));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(silu_mul_nvfp4)
ARCWELD_BIND(nvfp4_quantize)
ARCWELD_BIND(nvfp4_dequantize)
