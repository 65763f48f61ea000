// A loss's reduction, as `_reduction.py` passes it.
#pragma once

#include <string>

#include <tvm/ffi/string.h>

#include "arcweld/reduction.h"
#include "convert.h"

namespace arcweld::binding {

inline ReductionOptions to_reduction(const Arguments& args, const tvm::ffi::String& reduction,
                                     std::optional<double> divisor, const OptionalTensor& divisor_tensor) {
  ReductionOptions options;
  if (reduction == "none") {
    options.kind = Reduction::kNone;
  } else if (reduction == "sum") {
    options.kind = Reduction::kSum;
  } else if (reduction != "mean") {
    throw ValueError(std::string(args.op()) + ": reduction must be 'none', 'sum' or 'mean', but is '" +
                     std::string(reduction) + "'");
  }
  if (divisor) options.divisor = *divisor;
  if (divisor_tensor) options.divisor = args.view("divisor", *divisor_tensor);
  return options;
}

}  // namespace arcweld::binding
