// Questions about a GPU that code without the CUDA headers may ask.
#pragma once

#include "arcweld/tensor.h"

namespace arcweld::gpu {

bool is_hopper(Device device);
int multiprocessor_count(Device device);

// False without a driver, too.
bool has_code_for(Device device);

}  // namespace arcweld::gpu
