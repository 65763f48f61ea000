// Dense layers with their adapters, activation, residual, heads' norms and rotation inside the product.
//
// These are Hopper's alone, and throw DeviceError on any other back end. A weight's gradient is a plain product of what
// they take and give, and is left to cuBLAS.
#pragma once

#include "arcweld/dense/attention.h"
#include "arcweld/dense/fp8.h"
#include "arcweld/dense/linear.h"
#include "arcweld/dense/lora.h"
#include "arcweld/dense/lora_backward.h"
