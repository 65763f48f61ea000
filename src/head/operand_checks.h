// The checks of a head's tensors, which every objective shares.
#pragma once

#include "arcweld/head.h"
#include "core/checks.h"
#include "head/operands.h"
#include "softmax/tokens.h"

namespace arcweld::head {

struct CheckedOperands {
  Operands operands;
  softmax::Span span;
};

// Afterwards `check` knows the sizes "...", "H" and "V".
CheckedOperands check_operands(Checks& check, const TensorView& hidden, const TensorView& weight,
                               const std::optional<TensorView>& bias, const std::optional<VocabShard>& shard);

Gradients check_gradients(Checks& check, const TensorView& weight, const std::optional<TensorView>& bias,
                          const HeadGradients& gradients);

}  // namespace arcweld::head
