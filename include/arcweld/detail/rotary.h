// What only the Python binding needs of the rotary ops. It may change in any release.
#pragma once

#include <cstdint>
#include <string_view>

#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld::detail {

/// Throws the IndexError that `op` throws on the CPU for a bad position. `positions` is in host memory.
ARCWELD_API void check_positions(std::string_view op, const TensorView& positions, std::int64_t table_rows);

}  // namespace arcweld::detail
