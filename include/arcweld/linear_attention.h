// The ops of a linear-attention layer, over whole sequences. The chunked delta rule is composed in Python.
#pragma once

#include "arcweld/linear_attention/conv.h"
