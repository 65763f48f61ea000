// Block top-k's entry point that only the Python binding needs. It may change in any release.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld::detail {

/// Throws the IndexError that `op` throws on the CPU for a bad length or slot. Both tensors are in host memory.
ARCWELD_API void check_topk_indices(std::string_view op, const TensorView& seq_lens,
                                    const std::optional<TensorView>& slot_ids, std::int64_t requests);

}  // namespace arcweld::detail
