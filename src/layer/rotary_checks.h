// The checks of a rotation, for every op that has one.
#pragma once

#include "arcweld/layer/rotary.h"
#include "core/checks.h"
#include "layer/rotary.h"

namespace arcweld::rope {

// Of a tensor [B, S, heads, D] or [S, heads, D].
Operand heads_of(const TensorView& tensor);

// The forward problem for `x`, with no `out`.
Problem check_rotation(Checks& check, std::string_view name, const TensorView& x, const RotaryAngles& angles);

}  // namespace arcweld::rope
