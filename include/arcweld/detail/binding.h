// Entry points that only the Python binding needs. They may change in any release.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/head.h"
#include "arcweld/softmax.h"
#include "arcweld/tensor.h"

namespace arcweld::detail {

/// `linear_token_stats`, with errors that name `op`: Python's `linear_logp` is this too.
ARCWELD_API void linear_token_stats(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                                    const HeadState& state, const TokenStats& outputs, const Context& context);
ARCWELD_API std::size_t linear_token_stats_workspace_bytes(std::string_view op, const HeadInputs& inputs,
                                                           const LogitOptions& options, const HeadState& state,
                                                           const TokenStats& outputs, const Context& context);

/// Throws what `op` throws on the CPU for a bad target or temperature. Both tensors are in host memory.
ARCWELD_API void check_tokens(std::string_view op, const TensorView& target, const LogitOptions& options,
                              std::int64_t vocab);

/// Throws the IndexError that the delta rule `op` throws on the CPU for bad indices. Both are in host memory.
ARCWELD_API void check_slots(std::string_view op, const std::optional<TensorView>& slots,
                             const std::optional<TensorView>& cu_seqlens, std::int64_t batch, std::int64_t tokens,
                             std::int64_t pool_size, std::int64_t pad_slot);

/// Throws the IndexError that `op` throws on the CPU for a bad length or slot. Both tensors are in host memory.
ARCWELD_API void check_topk_indices(std::string_view op, const TensorView& seq_lens,
                                    const std::optional<TensorView>& slot_ids, std::int64_t requests);

/// The benchmark's floor: one trivial CUDA kernel that reads all of `source` and fills all of `destination`.
/// Both are contiguous, uint8 and aligned to 16 bytes. Either may be empty.
ARCWELD_API void move_bytes(const TensorView& source, const MutableTensorView& destination, bool dependent_launch,
                            const Context& context);

}  // namespace arcweld::detail
