// The end of a gradient that was made ahead of time: its upstream factor, and its one rounding.
#pragma once

#include "core/site.h"
#include "head/operands.h"

namespace arcweld::head {

struct Scaling {
  const float* unit;
  Rows upstream;  // One for each row.
  int64_t width;
  Gradient gradient;
};

void run_cpu(const Scaling& scaling, const Context& context);
void run_cuda(const Scaling& scaling, const Site& site);

}  // namespace arcweld::head
