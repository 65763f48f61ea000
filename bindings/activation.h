// The activations' names.
#pragma once

#include <string>
#include <string_view>

#include <tvm/ffi/string.h>

#include "arcweld/activation.h"
#include "convert.h"

namespace arcweld::binding {

inline Activation to_activation(const Arguments& args, std::string_view argument, const tvm::ffi::String& name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "squared_relu") return Activation::kSquaredRelu;
  if (name == "sigmoid") return Activation::kSigmoid;
  if (name == "identity") return Activation::kIdentity;
  throw ValueError(std::string(args.op()) + ": " + std::string(argument) +
                   " must be 'silu', 'gelu', 'gelu_tanh', 'relu', 'squared_relu', 'sigmoid' or 'identity', but is '" +
                   std::string(name) + "'");
}

}  // namespace arcweld::binding
