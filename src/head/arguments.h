// Checks the arguments of the head's ops, and turns them into passes.
#pragma once

#include <string_view>

#include "arcweld/head.h"
#include "core/checks.h"
#include "head/head.h"

namespace arcweld::head {

// The floats of each token's saved state: `linear_logp`'s normalizer, and `HeadState::saved`.
enum class Saved : std::uint8_t { kNormalizer = 2, kDistribution = HeadState::kSavedFloats };

template <class T>
T* data_or_null(const std::optional<MutableTensorView>& tensor) {
  return tensor ? static_cast<T*>(tensor->mutable_data()) : nullptr;
}

template <class T>
T* check_result(Checks& check, std::string_view name, const std::optional<MutableTensorView>& result, DType dtype) {
  if (result) check.tensor(name, *result).dtype({dtype}).shape({"..."}).contiguous();
  return data_or_null<T>(result);
}

// What both forms of `linear_token_stats` take, but for forward's exchange.
Forward check_token_stats(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                          Saved saved, const TokenStats& outputs);

Backward check_token_stats(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                           Saved saved, const TokenStatsGradients& upstream, const HeadGradients& gradients);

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
