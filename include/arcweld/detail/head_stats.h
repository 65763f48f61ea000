// An entry point that only the Python binding needs. It may change in any release.
#pragma once

#include "arcweld/head/stats.h"

namespace arcweld::detail {

/// Throws the IndexError that `linear_token_stats_full` throws on the CPU for a bad id. The tensors are in host memory.
ARCWELD_API void check_token_lists(const TensorView& target, const TokenLists& lists, const LogitOptions& options,
                                   std::int64_t vocab);

}  // namespace arcweld::detail
