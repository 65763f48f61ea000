#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"
#include "moe/gate_backward.cuh"

namespace arcweld::moe {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarpSize;

// Returns the lane's share of the weight's gradient.
template <class T, int kSize>
ARCWELD_DEVICE float differentiate_row(const GateBackward& step, int row, float weight) {
  float grad_weight = 0;
  for (int col = gpu::lane_index(); col < step.width / kSize; col += gpu::kWarpSize) {
    const GatePack<T, kSize> pack(step, row, col);
    pack.differentiate(pack.load_projected(), pack.load_upstream(), weight, grad_weight);
  }
  return grad_weight;
}

ARCWELD_DEVICE float sum_terms(const Matrix<float>& terms, int row) {
  float sum = 0;
  for (int col = 0; col < terms.cols; ++col) sum += *terms.at(row, col);
  return sum;
}

// The lane's share of what the down projection's bias adds to that.
template <class T, int kSize>
ARCWELD_DEVICE float bias_term(const GateBackward& step, int row) {
  using Pack = gpu::Pack<T, kSize>;
  const Matrix<const void>& bias = step.down_bias;
  const int expert = step.slots.groups.owner(row);
  const int packs = expert < 0 ? 0 : bias.cols / kSize;
  float term = 0;
#pragma unroll 1
  for (int col = gpu::lane_index(); col < packs; col += gpu::kWarpSize) {
    const Pack grads = static_cast<const Pack*>(step.grad_out)[int64_t{row} * packs + col];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int64_t at = expert * bias.row_stride + (col * kSize + i) * bias.col_stride;
      term = fmaf(grads[i], gpu::load_float(bias.data, step.down_bias_dtype, at), term);
    }
  }
  return term;
}

// A warp owns one slot and its row, and a lane every 32nd pack of that.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) gate_backward_kernel(const __grid_constant__ GateBackward step) {
  const int slot = gpu::warp_index_in_grid();
  const int token = slot / step.slots.per_token;
  const int64_t weight_at = step.weights.offset(token) + slot % step.slots.per_token * step.weights.column_stride;
  gpu::await_previous_kernel();
  if (token >= step.slots.tokens) return;

  const int row = step.slots.rows[slot];
  const float weight = gpu::load_float(step.weights.data, step.weights.dtype, weight_at);
  float grad_weight = 0;
  if (step.slots.has_row(row)) {
    if (step.row_weights != nullptr && gpu::lane_index() == 0) step.row_weights[row] = weight;
    if (step.weight_terms.data == nullptr) {
      grad_weight = differentiate_row<T, kSize>(step, row, weight);
    } else if (gpu::lane_index() == 0) {
      grad_weight = sum_terms(step.weight_terms, row);
    }
    if (step.down_bias.data != nullptr) grad_weight += bias_term<T, kSize>(step, row);
  }
  if (step.grad_weights == nullptr) return;
  grad_weight = gpu::warp_sum(grad_weight);
  if (gpu::lane_index() == 0) gpu::store_float(step.grad_weights, step.weights.dtype, slot, grad_weight);
}

// All that an epilogue leaves if there is no bias. A thread owns one slot.
__global__ void __launch_bounds__(kThreads) sum_terms_kernel(const __grid_constant__ GateBackward step) {
  const int slot = gpu::block_index() * kThreads + gpu::thread_index();
  gpu::await_previous_kernel();
  if (slot >= step.slots.tokens * step.slots.per_token) return;
  const int row = step.slots.rows[slot];
  const float sum = step.slots.has_row(row) ? sum_terms(step.weight_terms, row) : 0;
  gpu::store_float(step.grad_weights, step.weights.dtype, slot, sum);
}

}  // namespace

void run_cuda(const GateBackward& step, const Site& site) {
  const gpu::Stream stream(site);
  const int64_t slots = int64_t{step.slots.tokens} * step.slots.per_token;
  if (step.weight_terms.data != nullptr && step.down_bias.data == nullptr) {
    return stream.launch(sum_terms_kernel, {.blocks = ceil_div(slots, kThreads), .threads = kThreads}, step);
  }
  gpu::with_float_type(step.dtype, [&]<class T>(T) {
    constexpr int kVector = gpu::kVectorSize<T>;
    // The other matrices are in the workspace, which is aligned.
    const bool in_vectors =
        step.width % kVector == 0 && step.down_bias.cols % kVector == 0 && is_aligned(step.projected, 16);
    stream.launch(in_vectors ? gate_backward_kernel<T, kVector> : gate_backward_kernel<T, 1>,
                  {.blocks = ceil_div(slots, kWarps), .threads = kThreads}, step);
  });
}

}  // namespace arcweld::moe
