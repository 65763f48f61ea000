// The dense product of a forward pass that `inspects`. It fills the records.
#pragma once

#include "head/stats/stats.h"

namespace arcweld::head {

void inspect_on_hopper(const FullForward& pass, Arena& arena, const Site& site);
void inspect_portably(const FullForward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::head
