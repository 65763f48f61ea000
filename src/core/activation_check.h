#pragma once

#include "arcweld/activation.h"
#include "core/checks.h"

namespace arcweld {

inline void check_kind(const Checks& check, Activation kind) {
  if (kind > Activation::kIdentity) check.fail("kind must be an Activation, but is ", static_cast<int>(kind));
}

}  // namespace arcweld
