// Checks the arguments of the head's ops, and turns them into passes.
#pragma once

#include <string_view>

#include "arcweld/head.h"
#include "head/head.h"

namespace arcweld::head {

// The floats of each token's saved state: `linear_logp`'s normalizer, and `HeadState::saved`.
enum class Saved : std::uint8_t { kNormalizer = 2, kDistribution = HeadState::kSavedFloats };

Forward check_forward(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                      const HeadState& state, Saved saved, const TokenStats& outputs);

Backward check_backward(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                        const HeadState& state, Saved saved, const TokenStatsGradients& upstream,
                        const HeadGradients& gradients);

Forward check_forward(std::string_view op, const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                      const HeadState& state, const MutableTensorView& loss);

Backward check_backward(std::string_view op, const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                        const HeadState& state, const TensorView& grad_loss, const HeadGradients& gradients);

}  // namespace arcweld::head
