// Layer ops: what runs between a transformer's matrix products.
#pragma once

#include "arcweld/layer/norm.h"
#include "arcweld/layer/pointwise.h"
#include "arcweld/layer/rotary.h"
