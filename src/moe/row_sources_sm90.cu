// Turns a plan around, for the products that go by row.
#include "cuda/floats.cuh"
#include "cuda/runtime.cuh"
#include "moe/products.h"

namespace arcweld::moe {
namespace {

constexpr int kThreads = 256;

// A thread owns one slot.
__global__ void __launch_bounds__(kThreads) row_sources_kernel(const __grid_constant__ RowSources list) {
  const auto& [slots, weights, tokens, row_weights] = list;
  const int slot = gpu::block_index() * kThreads + gpu::thread_index();
  const int token = slot / slots.per_token;
  gpu::await_previous_kernel();
  if (token >= slots.tokens) return;
  const int row = slots.rows[slot];
  if (!slots.has_row(row)) return;
  tokens[row] = token;
  const int64_t at = weights.offset(token) + slot % slots.per_token * weights.column_stride;
  row_weights[row] = gpu::load_float(weights.data, weights.dtype, at);
}

}  // namespace

void run_hopper(const RowSources& list, const Site& site) {
  const int64_t slots = int64_t{list.slots.tokens} * list.slots.per_token;
  gpu::Stream(site).launch(row_sources_kernel, {.blocks = ceil_div(slots, kThreads), .threads = kThreads}, list);
}

}  // namespace arcweld::moe
