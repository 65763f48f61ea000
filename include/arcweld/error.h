// What Arcweld throws. All but DeviceError are thrown before any launch or write.
#pragma once

#include <stdexcept>

#include "arcweld/export.h"

namespace arcweld {

/// The base of every exception that Arcweld throws.
class ARCWELD_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has the wrong shape, layout, device or value.
class ARCWELD_API ValueError : public Error {
 public:
  using Error::Error;
};

/// A tensor has the wrong element type.
class ARCWELD_API TypeError : public Error {
 public:
  using Error::Error;
};

/// An index tensor in host memory holds a value out of range.
class ARCWELD_API IndexError : public Error {
 public:
  using Error::Error;
};

/// A CUDA call failed, or this build has no code for the device.
class ARCWELD_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace arcweld
