// The activation functions that ops can apply.
#pragma once

#include <cstdint>
#include <limits>
#include <variant>

namespace arcweld {

/// Each keeps its relative accuracy, and its derivative's, far into the negative tail. NaN gives NaN.
enum class Activation : std::uint8_t {
  kSilu,         ///< x * sigmoid(x)
  kGelu,         ///< x * (1 + erf(x / sqrt(2))) / 2
  kGeluTanh,     ///< x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
  kRelu,         ///< max(x, 0), whose derivative at 0 is 0
  kSquaredRelu,  ///< max(x, 0)^2
  kSigmoid,      ///< 1 / (1 + exp(-x))
  kIdentity,     ///< x
};

/// The clamped forms of silu(gate) * up. With g = min(gate, gate_limit), the result is
///
///     min(g * sigmoid(alpha * g), activation_limit) * (clamp(up, -up_limit, up_limit) + up_offset)
///
/// A gradient passes a clamp up to and at its limit. gpt-oss has {1.702, 7, kNoLimit, 7, 1}.
struct Swiglu {
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  float alpha = 1;
  float gate_limit = kNoLimit;
  float activation_limit = kNoLimit;
  float up_limit = kNoLimit;
  float up_offset = 0;
};

/// How a gate and its up are combined. An `Activation` f stands for f(gate) * up.
using GateKind = std::variant<Activation, Swiglu>;

}  // namespace arcweld
