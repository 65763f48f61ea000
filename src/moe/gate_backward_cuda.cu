#include "cuda/pairs.cuh"
#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"
#include "moe/gate_backward.h"

namespace arcweld::moe {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarpSize;

// Returns the lane's share of the weight's gradient.
template <class T, int kSize>
ARCWELD_DEVICE float differentiate_row(const GateBackward& step, int64_t row, float weight) {
  using Pack = gpu::Pack<T, kSize>;
  const int packs = step.width / kSize;
  float grad_weight = 0;
  for (int col = gpu::lane_index(); col < packs; col += gpu::kWarpSize) {
    const int64_t inner_at = row * packs + col;
    const int64_t gate_at = inner_at + (step.interleaved ? inner_at : row * packs);
    const int64_t up_at = gate_at + (step.interleaved ? 1 : packs);
    Pack gate = static_cast<const Pack*>(step.projected)[gate_at];
    Pack up = static_cast<const Pack*>(step.projected)[up_at];
    const Pack upstream = step.upstream != nullptr ? static_cast<const Pack*>(step.upstream)[inner_at] : Pack{};
    if (step.interleaved) gpu::unzip(gate, up);
    float weighted[kSize];
    float grad_gate[kSize];
    float grad_up[kSize];
    with_gating(step.gating, [&](const auto& kind) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const GateTerms terms = gate_terms(kind, gate[i], up[i], upstream[i], weight);
        weighted[i] = terms.weighted;
        grad_gate[i] = terms.grad_gate;
        grad_up[i] = terms.grad_up;
        grad_weight += terms.grad_weight;
      }
    });
    if (step.weighted != nullptr) static_cast<Pack*>(step.weighted)[inner_at] = Pack::rounded(weighted);
    if (step.grad_projected != nullptr) {
      if (step.interleaved) gpu::zip(grad_gate, grad_up);
      static_cast<Pack*>(step.grad_projected)[gate_at] = Pack::rounded(grad_gate);
      static_cast<Pack*>(step.grad_projected)[up_at] = Pack::rounded(grad_up);
    }
  }
  return grad_weight;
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
    grad_weight = differentiate_row<T, kSize>(step, row, weight);
    if (step.down_bias.data != nullptr) grad_weight += bias_term<T, kSize>(step, row);
  }
  if (step.grad_weights == nullptr) return;
  grad_weight = gpu::warp_sum(grad_weight);
  if (gpu::lane_index() == 0) gpu::store_float(step.grad_weights, step.weights.dtype, slot, grad_weight);
}

}  // namespace

void run_cuda(const GateBackward& step, const Site& site) {
  const gpu::Stream stream(site);
  gpu::with_float_type(step.dtype, [&]<class T>(T) {
    constexpr int kVector = gpu::kVectorSize<T>;
    // The other matrices are in the workspace, which is aligned.
    const bool in_vectors =
        step.width % kVector == 0 && step.down_bias.cols % kVector == 0 && is_aligned(step.projected, 16);
    stream.launch(in_vectors ? gate_backward_kernel<T, kVector> : gate_backward_kernel<T, 1>,
                  {.blocks = ceil_div(int64_t{step.slots.tokens} * step.slots.per_token, kWarps), .threads = kThreads},
                  step);
  });
}

}  // namespace arcweld::moe
