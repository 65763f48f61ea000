// NVFP4: 4-bit floats with one 8-bit scale for each block of 16 columns, as block-scaled matrix products read them.
//
// A nibble is a sign bit (8) and a code into {0, 0.5, 1, 1.5, 2, 3, 4, 6}. It decodes as code * scale / G, where G is
// the global scale. Leading dimensions count as rows. The E4M3 scale of row r, block j is the byte at
//
//   512 * (r / 128 * ceil(cols / 64) + j / 4) + 16 * (r % 32) + 4 * (r % 128 / 32) + j % 4
//
// Inputs may have any strides. cols is a multiple of 16 and at most 2^30, and rows * ceil(cols / 64) is at most 2^30.
#pragma once

#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

enum class Nvfp4Rounding : std::uint8_t {
  /// Scales and codes round to nearest even, as in TensorRT-LLM, FlashInfer and vLLM.
  kNearest,
  /// Scales round up and codes' ties away from zero, as in FlashRT. Takes bfloat16, and no global scale.
  kFlashRt,
};

struct Nvfp4Options {
  /// G: one float32, on the tensors' device. 1 if left out. Outside [1e-30, 1e30] it makes every scale NaN.
  std::optional<TensorView> global_scale{};
  Nvfp4Rounding rounding = Nvfp4Rounding::kNearest;
};

struct Nvfp4Outputs {
  /// [..., cols / 2], uint8, contiguous and aligned to 8 bytes. The even column is in the low nibble.
  MutableTensorView packed;
  /// Flat, uint8, contiguous and aligned to 16 bytes. Its first `nvfp4_scale_bytes` are written, padding as 0.
  MutableTensorView scales;
};

/// The size of `scales`: ceil(rows / 128) * ceil(cols / 64) * 512.
ARCWELD_API std::int64_t nvfp4_scale_bytes(std::int64_t rows, std::int64_t cols);

/// Quantises `x`: [..., cols], in bfloat16, float16 or float32. A block with a NaN gets a NaN scale and zero nibbles.
ARCWELD_API void nvfp4_quantize(const TensorView& x, const Nvfp4Options& options, const Nvfp4Outputs& outputs,
                                const Context& context);

/// Quantises SiLU(gate) * up, rounded to their type. Without `up`, `gate` is [..., 2 * cols], gate half first.
ARCWELD_API void silu_mul_nvfp4(const TensorView& gate, const std::optional<TensorView>& up,
                                const Nvfp4Options& options, const Nvfp4Outputs& outputs, const Context& context);

/// Decodes into `out`: [..., cols], of any of the three float types, contiguous and aligned to 16 bytes.
ARCWELD_API void nvfp4_dequantize(const TensorView& packed, const TensorView& scales,
                                  const std::optional<TensorView>& global_scale, const MutableTensorView& out,
                                  const Context& context);

}  // namespace arcweld
