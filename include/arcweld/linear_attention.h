// The ops of a linear-attention layer, over whole sequences.
#pragma once

#include "arcweld/linear_attention/conv.h"
#include "arcweld/linear_attention/delta_rule.h"
