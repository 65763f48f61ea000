// Mixture of experts: routing that drops no token, and products over each expert's rows.
#pragma once

#include "arcweld/moe/grouped_linear.h"
#include "arcweld/moe/mlp.h"
#include "arcweld/moe/plan.h"
#include "arcweld/moe/routing.h"
