// What CPU kernels are made of: threads, vector instructions and conversions.
#pragma once

#include <functional>

#include "arcweld/context.h"
#include "core/rows.h"

// Compiles a function for each width of x86 vector, and picks one when the library loads.
#ifdef __x86_64__
#define ARCWELD_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define ARCWELD_VECTORIZED
#endif

namespace arcweld::cpu {

int thread_count(const Context& context);

// Runs `task(index, thread)` for each index below `count`, with `thread` below `threads`.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t index, int thread)>& task);

// Widens one row of any float type into `out[0, rows.width)`.
void load_row(const Rows& rows, int64_t index, float* out);

// Rounds `count` values into a contiguous tensor of any float type, from its element `first` on.
void store_floats(const float* values, int64_t count, void* tensor, DType dtype, int64_t first);

}  // namespace arcweld::cpu
