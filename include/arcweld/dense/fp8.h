// Operands in FP8, for the dense layers' products.
//
// Values are E4M3, in tensors of uint8, and a value times its scale is the number that it stands for. A scale maps the
// largest magnitude among its values to 448. It is NaN or infinite if one of them is. Widths are multiples of 16, and
// rows are contiguous and start on 16 bytes. What is quantised may have any float type.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "arcweld/activation.h"
#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// Says that a product's main operands are in FP8. The scales are float32 and contiguous.
struct Fp8Scales {
  TensorView rows;  ///< One for each row of the result.
  TensorView cols;  ///< One for each of its columns. They start on 16 bytes.
  DType dtype;      ///< Of the product's other tensors: bfloat16 or float16.
};

struct Fp8Matrix {
  MutableTensorView values;
  MutableTensorView scales;  ///< One for each row of `values`, in float32, and contiguous.
};

/// `x` and `out.values` are [M, K].
ARCWELD_API void fp8_quantize(const TensorView& x, const Fp8Matrix& out, const Context& context);

/// An RMS norm over each row.
struct Fp8Norm {
  static constexpr int kMaxWidth = 16'384;

  std::optional<TensorView> weight{};  ///< [K]. Without it, nothing is scaled.
  double eps = 1e-6;                   ///< At least 0.
  bool zero_centered = false;          ///< Scales by 1 + weight.
  DType dtype = DType::kBFloat16;      ///< What the result is rounded to, first: bfloat16 or float16.
};

/// `fp8_quantize` of the norm of `x`, in one pass. The norm itself is written only if `normed` [M, K] is given.
ARCWELD_API void fp8_quantize_normed(const TensorView& x, const Fp8Norm& norm, const Fp8Matrix& out,
                                     const std::optional<MutableTensorView>& normed, const Context& context);

/// Transposes `x` [M, K] into `out` [K, P], with the scales [M] that `fp8_quantize` gave for it. `x` may also be the
/// values themselves. P is at least M, which isn't 0, and the rest of each row gets zeros.
ARCWELD_API void fp8_transpose(const TensorView& x, const TensorView& scales, const MutableTensorView& out,
                               const Context& context);

struct Fp8Layouts {
  /// [K, P], padded as by `fp8_transpose`, with a scale for each column of the matrix.
  Fp8Matrix transposed;
  /// What `fp8_quantize` gives, from the same pass. The factors have no part in it.
  std::optional<Fp8Matrix> upright{};
};

/// Quantises the columns of the matrix [M, K] that `blocks` make, one below the other, with each row times its factor.
/// No block is empty, and all but the last have a multiple of 16 rows. `factors` is [M], like a product's scales.
ARCWELD_API void fp8_quantize_columns(const std::vector<TensorView>& blocks, const std::optional<TensorView>& factors,
                                      const Fp8Layouts& out, const Context& context);
ARCWELD_API std::size_t fp8_quantize_columns_workspace_bytes(const std::vector<TensorView>& blocks,
                                                             const std::optional<TensorView>& factors,
                                                             const Fp8Layouts& out, const Context& context);

/// The first two are both bfloat16, or both float16.
struct Fp8GateUpstream {
  TensorView grad_activated;    ///< [M, F].
  TensorView gate_up;           ///< [M, 2 * F].
  TensorView factors;           ///< [M], as for `fp8_quantize_columns`.
  TensorView activated_scales;  ///< [M], which `fp8_quantize` gave for forward's activation.
};

struct Fp8GateGradients {
  Fp8Layouts gate_up;           ///< What `fp8_quantize_columns` gives for the gradient of `gate_up`.
  MutableTensorView activated;  ///< [F, P]: what `fp8_transpose` gives for forward's activation.
};

/// Back through a gated activation, to the operands of the products on both sides. Nothing is stored in 16 bits.
ARCWELD_API void fp8_gate_backward(const Fp8GateUpstream& upstream, const GateKind& kind, const Fp8GateGradients& out,
                                   const Context& context);
ARCWELD_API std::size_t fp8_gate_backward_workspace_bytes(const Fp8GateUpstream& upstream, const GateKind& kind,
                                                          const Fp8GateGradients& out, const Context& context);

}  // namespace arcweld
