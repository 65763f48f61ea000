#pragma once

#include <cmath>

#include "arcweld/activation.h"
#include "core/checks.h"

namespace arcweld {

inline void check_kind(const Checks& check, Activation kind) {
  if (kind > Activation::kIdentity) check.fail("kind must be an Activation, but is ", static_cast<int>(kind));
}

inline void check_kind(const Checks& check, const Swiglu& swiglu) {
  const auto require = [&](std::string_view name, float value, bool is_valid, std::string_view expected) {
    if (!is_valid) check.fail(name, " must be ", expected, ", but is ", value);
  };
  require("alpha", swiglu.alpha, std::isfinite(swiglu.alpha), "finite");
  require("up_offset", swiglu.up_offset, std::isfinite(swiglu.up_offset), "finite");
  require("gate_limit", swiglu.gate_limit, swiglu.gate_limit > 0, "positive");
  require("activation_limit", swiglu.activation_limit, swiglu.activation_limit > 0, "positive");
  require("up_limit", swiglu.up_limit, swiglu.up_limit > 0, "positive");
}

inline void check_kind(const Checks& check, const GateKind& kind) {
  std::visit([&](const auto& each) { check_kind(check, each); }, kind);
}

}  // namespace arcweld
