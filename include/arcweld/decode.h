// Decode ops. Each is one launch, with no workspace.
#pragma once

#include "arcweld/decode/gated_delta.h"
#include "arcweld/decode/nvfp4.h"
#include "arcweld/decode/topk.h"
