// For the binding only, outside the compatibility promise.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "arcweld/export.h"
#include "arcweld/moe/plan.h"

namespace arcweld::detail {

/// Throws what `op` would on the CPU if a plan in host memory doesn't fit a matrix of `num_rows` rows.
ARCWELD_API void check_plan(std::string_view op, const std::optional<TensorView>& rows, const ExpertRows& experts,
                            std::int64_t num_rows);

}  // namespace arcweld::detail
