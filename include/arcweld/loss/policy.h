// The clipped policy-gradient loss of PPO, GRPO and GSPO. For each unmasked token,
//
//   r = exp(logp - old_logp)        d = ref_logp - logp
//   loss = -weight * min(r * A, clamp(r, 1 - eps_low, 1 + eps_high) * A) + kl_coef * (exp(d) - d - 1)
//
// A ratio exactly on a bound passes gradient. A masked token gives 0, whatever its inputs hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/reduction.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// Each is [...] and float32, with any strides: a stride of 0 gives one value for a whole sequence.
struct PolicyInputs {
  TensorView old_logp;
  TensorView advantages;
  std::optional<TensorView> ref_logp{};
  std::optional<TensorView> weights{};
};

/// None may be negative.
struct PolicyOptions {
  double eps_low = 0.2;
  double eps_high = 0.2;
  double kl_coef = 0;  ///< Anything but 0 needs `ref_logp`.
};

/// All are float32 and contiguous. The metrics have no dimensions, and are 0 if every token is masked.
struct PolicyOutputs {
  MutableTensorView loss;
  /// The share of the unmasked tokens whose gradient the clip removed.
  std::optional<MutableTensorView> clip_fraction{};
  /// The mean of exp(d) - d - 1 over the unmasked tokens. Needs `ref_logp`.
  std::optional<MutableTensorView> kl{};
};

}  // namespace arcweld
