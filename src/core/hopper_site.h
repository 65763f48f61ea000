// For the fused ops, which C++ has on Hopper alone.
#pragma once

#include "core/checks.h"
#include "core/site.h"

namespace arcweld {

// Throws DeviceError on any other back end.
inline Site hopper_site(const Checks& check, Device device, const Context& context) {
  const Site site = Site::of(device, context);
  if (!site.is_hopper()) {
    check.fail<DeviceError>("it needs Hopper's back end, but ", to_string(device), " has ", to_string(site.backend));
  }
  return site;
}

}  // namespace arcweld
