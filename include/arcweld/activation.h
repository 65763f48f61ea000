// The activation functions that ops can apply.
#pragma once

#include <cstdint>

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

}  // namespace arcweld
