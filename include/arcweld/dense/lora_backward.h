// The gradients of packed adapters, for Hopper. Each op reads its large matrix once, and sums in a fixed order.
//
// All matrices but the adapters' own gradients are bfloat16, with contiguous rows that start on 16 bytes. Their widths
// are multiples of 8. Ranks above 64 work, but a GEMM library is then faster.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// One of up to three adapters, in the order of `pack_adapters`.
struct AdapterGradient {
  std::int64_t first_row = 0;  ///< Of its layer. A multiple of 8.
  std::int64_t rows = 0;
  std::int64_t rank = 0;
  double scale = 1;
  /// That of `b`, [rows, rank], or of `a`, [rank, K], if it is wanted. It may have any strides, and any float type.
  std::optional<MutableTensorView> gradient{};
};

struct AdaptersUpstream {
  TensorView grad_out;  ///< [M, N].
  TensorView xa;        ///< [M, R]: forward's x * a^T.
  TensorView b;         ///< [N, R], packed.
};

/// Writes the gradient of each `b`, and `grad_xa` [M, R], which is grad_out * b: the left of backward's `LoraTerm`.
ARCWELD_API void adapters_backward_b(const AdaptersUpstream& upstream, const std::vector<AdapterGradient>& adapters,
                                     const MutableTensorView& grad_xa, const Context& context);

/// Writes the gradient of each `a`, from `x` [M, K].
ARCWELD_API void adapters_backward_a(const TensorView& x, const std::vector<AdapterGradient>& adapters,
                                     const TensorView& grad_xa, const Context& context);

/// The workspace that each op needs for the same arguments. Neither reads a tensor's data.
///@{
ARCWELD_API std::size_t adapters_backward_b_workspace_bytes(const AdaptersUpstream& upstream,
                                                            const std::vector<AdapterGradient>& adapters,
                                                            const MutableTensorView& grad_xa, const Context& context);
ARCWELD_API std::size_t adapters_backward_a_workspace_bytes(const TensorView& x,
                                                            const std::vector<AdapterGradient>& adapters,
                                                            const TensorView& grad_xa, const Context& context);
///@}

}  // namespace arcweld
