// The NVFP4 ops: argument checks, and the choice of back end.
#include "decode/nvfp4.h"

#include "core/checks.h"

namespace arcweld {
namespace {

using nvfp4::kBlockCols;
using nvfp4::kTileCols;
using std::uint8_t;

// Kernels count columns, and the pieces of 64 that rows are cut into, in 32 bits. Offsets are 64-bit.
constexpr int64_t kMaxSize = int64_t{1} << 30;

// Returns the size of the scales.
int64_t check_sizes(const Checks& check, int64_t rows, int64_t cols) {
  check.at_most("cols", cols, kMaxSize);
  const int64_t tiles_across = ceil_div(cols, kTileCols);
  if (tiles_across == 0) return 0;
  if (rows > kMaxSize / tiles_across)
    check.fail("rows must be at most ", kMaxSize / tiles_across, " with ", cols, " columns, but is ", rows);
  return ceil_div(rows, nvfp4::kTileRows) * tiles_across * nvfp4::kTileBytes;
}

Rows check_width(const Checks& check, std::string_view name, const TensorView& tensor, int multiple) {
  const Rows rows = Rows::of_vectors(tensor);
  if (rows.width % multiple != 0) {
    check.fail(name, "'s last dimension must be a multiple of ", multiple, ", but is ", rows.width);
  }
  return rows;
}

Checks::Argument check_scales(Checks& check, const TensorView& scales, int64_t rows, int64_t cols) {
  const int64_t needed = check_sizes(check, rows, cols);
  Checks::Argument argument = check.tensor("scales", scales).dtype({DType::kUInt8}).shape({"bytes"});
  if (scales.numel() < needed) {
    check.fail("scales must hold at least ", needed, " bytes for ", rows, " rows of ", cols, " columns, but holds ",
               scales.numel());
  }
  return argument;
}

const float* check_global_scale(Checks& check, const std::optional<TensorView>& global_scale) {
  if (!global_scale) return nullptr;
  check.tensor("global_scale", *global_scale).dtype({DType::kFloat32});
  if (global_scale->numel() != 1) {
    check.fail("global_scale must have one element, but has shape ", to_string(global_scale->shape()));
  }
  return static_cast<const float*>(global_scale->data());
}

void quantize(Checks& check, std::string_view input_name, const Rows& input, const std::optional<Rows>& up,
              const Nvfp4Options& options, const Nvfp4Outputs& outputs, const Context& context) {
  if (options.rounding == Nvfp4Rounding::kFlashRt) {
    if (input.dtype != DType::kBFloat16) {
      check.fail<TypeError>(input_name, " must be bfloat16 for flashrt rounding, but is ", to_string(input.dtype));
    }
    if (options.global_scale) check.fail("global_scale must be left out for flashrt rounding, but was given");
  }
  check_scales(check, outputs.scales, input.count, input.width).contiguous().aligned(nvfp4::kLineBytes);
  check.tensor("packed", outputs.packed)
      .dtype({DType::kUInt8})
      .shape({"...", static_cast<int>(input.width / 2)})
      .contiguous()
      .aligned(kBlockCols / 2);
  const nvfp4::Quantize problem{.input = input,
                                .up = up,
                                .global_scale = check_global_scale(check, options.global_scale),
                                .rounding = options.rounding,
                                .packed = static_cast<uint8_t*>(outputs.packed.mutable_data()),
                                .scales = static_cast<uint8_t*>(outputs.scales.mutable_data())};
  Site::of(outputs.packed.device(), context).run(problem);
}

}  // namespace

Rows nvfp4::column_range(Rows rows, int64_t first, int64_t width) {
  if (rows.count > 0)
    rows.data = static_cast<const std::byte*>(rows.data) + first * rows.column_stride * size_of(rows.dtype);
  rows.width = width;
  return rows;
}

int64_t nvfp4_scale_bytes(int64_t rows, int64_t cols) {
  const Checks check("nvfp4_scale_bytes");
  if (rows < 0) check.fail("rows must not be negative, but is ", rows);
  if (cols < 0 || cols % kBlockCols != 0) check.fail("cols must be a multiple of 16 and not negative, but is ", cols);
  return check_sizes(check, rows, cols);
}

void nvfp4_quantize(const TensorView& x, const Nvfp4Options& options, const Nvfp4Outputs& outputs,
                    const Context& context) {
  Checks check("nvfp4_quantize");
  check.tensor("x", x).floating().shape({"...", "cols"});
  quantize(check, "x", check_width(check, "x", x, kBlockCols), std::nullopt, options, outputs, context);
}

void silu_mul_nvfp4(const TensorView& gate, const std::optional<TensorView>& up, const Nvfp4Options& options,
                    const Nvfp4Outputs& outputs, const Context& context) {
  Checks check("silu_mul_nvfp4");
  check.tensor("gate", gate).floating().shape({"...", "cols"});
  if (up) {
    check.tensor("up", *up).dtype_of("gate", gate).shape({"...", "cols"});
    const Rows rows = check_width(check, "gate", gate, kBlockCols);
    return quantize(check, "gate", rows, Rows::of_vectors(*up), options, outputs, context);
  }
  const Rows merged = check_width(check, "without up, gate", gate, 2 * kBlockCols);
  const int64_t cols = merged.width / 2;
  quantize(check, "gate", nvfp4::column_range(merged, 0, cols), nvfp4::column_range(merged, cols, cols), options,
           outputs, context);
}

void nvfp4_dequantize(const TensorView& packed, const TensorView& scales, const std::optional<TensorView>& global_scale,
                      const MutableTensorView& out, const Context& context) {
  Checks check("nvfp4_dequantize");
  check.tensor("packed", packed).dtype({DType::kUInt8}).shape({"...", "cols / 2"});
  const Rows rows = check_width(check, "packed", packed, kBlockCols / 2);
  check_scales(check, scales, rows.count, 2 * rows.width);
  check.tensor("out", out).floating().shape({"...", static_cast<int>(2 * rows.width)}).contiguous().aligned(16);
  const nvfp4::Dequantize problem{.packed = rows,
                                  .scales = static_cast<const uint8_t*>(scales.data()),
                                  .scale_stride = scales.strides()[0],
                                  .global_scale = check_global_scale(check, global_scale),
                                  .out = out.mutable_data(),
                                  .out_dtype = out.dtype()};
  Site::of(packed.device(), context).run(problem);
}

}  // namespace arcweld
