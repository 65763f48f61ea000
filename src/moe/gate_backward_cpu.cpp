// A task owns one token's slots, and goes along each one's row in pieces that stay in the cache.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "core/cpu.h"
#include "moe/gate_backward.h"

namespace arcweld::moe {
namespace {

constexpr int kPieceSize = 1024;

struct Piece {
  std::array<float, kPieceSize> gate;
  std::array<float, kPieceSize> up;
  std::array<float, kPieceSize> inner;
};

// Replaces the gate and up by their gradients, and the upstream by the weighted activation.
template <class Kind>
ARCWELD_VECTORIZED float differentiate(Kind kind, Piece& piece, int count, float weight) {
  float grad_weight = 0;
#pragma omp simd reduction(+ : grad_weight)
  for (int i = 0; i < count; ++i) {
    const GateTerms terms = gate_terms(kind, piece.gate[i], piece.up[i], piece.inner[i], weight);
    piece.gate[i] = terms.grad_gate;
    piece.up[i] = terms.grad_up;
    piece.inner[i] = terms.weighted;
    grad_weight += terms.grad_weight;
  }
  return grad_weight;
}

// The elements of `tensor` from `first` on, as one row.
cpu::Plane run_at(const void* tensor, DType dtype, int64_t first, int64_t stride) {
  return {static_cast<const std::byte*>(tensor) + first * size_of(dtype), dtype, {0, stride}};
}

// Returns the weight's gradient, without the bias's term.
float differentiate_row(const GateBackward& step, int64_t row, float weight) {
  float grad_weight = 0;
  Piece piece{};
  for (int col = 0; col < step.width; col += kPieceSize) {
    const int count = std::min(kPieceSize, step.width - col);
    const int64_t inner_at = row * step.width + col;
    const int stride = step.interleaved ? 2 : 1;
    const int64_t gate_at = 2 * row * step.width + int64_t{col} * stride;
    const int64_t up_at = gate_at + (step.interleaved ? 1 : step.width);
    const auto load = [&](const void* matrix, int64_t first, int step_size, float* values) {
      if (matrix != nullptr) cpu::convert(run_at(matrix, step.dtype, first, step_size), cpu::floats(values), 1, count);
    };
    const auto store = [&](void* matrix, int64_t first, int step_size, float* values) {
      if (matrix != nullptr) cpu::convert(cpu::floats(values), run_at(matrix, step.dtype, first, step_size), 1, count);
    };
    load(step.projected, gate_at, stride, piece.gate.data());
    load(step.projected, up_at, stride, piece.up.data());
    load(step.upstream, inner_at, 1, piece.inner.data());
    with_gating(step.gating, [&](const auto& kind) { grad_weight += differentiate(kind, piece, count, weight); });
    store(step.grad_projected, gate_at, stride, piece.gate.data());
    store(step.grad_projected, up_at, stride, piece.up.data());
    store(step.weighted, inner_at, 1, piece.inner.data());
  }
  return grad_weight;
}

float bias_term(const GateBackward& step, int row) {
  const Matrix<const void>& bias = step.down_bias;
  const int expert = step.slots.groups.owner(row);
  std::array<float, kPieceSize> biases;
  std::array<float, kPieceSize> grads;
  float total = 0;
  for (int col = 0; col < bias.cols && expert >= 0; col += kPieceSize) {
    const int count = std::min(kPieceSize, bias.cols - col);
    const int64_t bias_at = expert * bias.row_stride + col * bias.col_stride;
    cpu::convert(run_at(bias.data, step.down_bias_dtype, bias_at, bias.col_stride), cpu::floats(biases.data()), 1,
                 count);
    cpu::convert(run_at(step.grad_out, step.dtype, int64_t{row} * bias.cols + col, 1), cpu::floats(grads.data()), 1,
                 count);
    total += std::transform_reduce(biases.begin(), biases.begin() + count, grads.begin(), 0.0F);
  }
  return total;
}

}  // namespace

void run_cpu(const GateBackward& step, const Context& context) {
  const Slots& slots = step.slots;
  cpu::parallel_for(slots.tokens, cpu::thread_count(context), [&](int64_t token, int /*thread*/) {
    std::vector<float> weights(slots.per_token);  // Each becomes its gradient.
    cpu::load_row(step.weights, token, weights.data());
    for (int slot = 0; slot < slots.per_token; ++slot) {
      const int row = slots.of_token(token)[slot];
      const float weight = std::exchange(weights[slot], 0.0F);
      if (!slots.has_row(row)) continue;
      if (step.row_weights != nullptr) step.row_weights[row] = weight;
      weights[slot] = differentiate_row(step, row, weight);
      if (step.down_bias.data != nullptr) weights[slot] += bias_term(step, row);
    }
    if (step.grad_weights == nullptr) return;
    cpu::store_floats(weights.data(), slots.per_token, step.grad_weights, step.weights.dtype, token * slots.per_token);
  });
}

}  // namespace arcweld::moe
