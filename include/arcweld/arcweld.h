// The whole C++ API.
#pragma once

#include "arcweld/context.h"
#include "arcweld/decode.h"
#include "arcweld/dense.h"
#include "arcweld/error.h"
#include "arcweld/head.h"
#include "arcweld/head/distill.h"
#include "arcweld/head/stats.h"
#include "arcweld/info.h"
#include "arcweld/layer.h"
#include "arcweld/linear_attention.h"
#include "arcweld/loss.h"
#include "arcweld/moe.h"
#include "arcweld/reduction.h"
#include "arcweld/softmax.h"
#include "arcweld/tensor.h"
