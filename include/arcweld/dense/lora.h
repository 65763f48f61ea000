// Low-rank adapters, as one more term of a dense layer's product.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// Adds scale * (x * a^T) * b^T to a layer. The two may have any strides, and any float type.
struct Adapter {
  TensorView a;  ///< [r, K].
  TensorView b;  ///< [N, r].
  double scale = 1;
  /// The layer's first row among those of all the layers that share its input.
  std::int64_t first_row = 0;
};

/// One adapter that stands for up to three. Both are contiguous, in bfloat16 or float16, and start on 16 bytes. R is at
/// least the sum of the ranks. It and K are multiples of 8, and a multiple of 64 is the fastest R.
struct PackedAdapters {
  MutableTensorView a;  ///< [R, K]: each `a` in turn, and then zeros.
  MutableTensorView b;  ///< [N, R]: each `b` times its scale, at its layer's rows and its own ranks. Zero elsewhere.
};

ARCWELD_API void pack_adapters(const std::vector<Adapter>& adapters, const PackedAdapters& packed,
                               const Context& context);

/// A product's low-rank term, from packed adapters.
struct LoraTerm {
  /// [M, R]. In forward x * a^T, which `linear` gives. In backward grad_out * b.
  TensorView left;
  /// In forward b, and in backward a.
  TensorView right;
};

}  // namespace arcweld
