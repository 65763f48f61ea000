// A task owns one token's slots, and goes along each one's row in pieces that stay in the cache.
#include <algorithm>
#include <array>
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
template <Activation kKind>
ARCWELD_VECTORIZED float differentiate(Piece& piece, int count, float weight) {
  float grad_weight = 0;
#pragma omp simd reduction(+ : grad_weight)
  for (int i = 0; i < count; ++i) {
    const GateTerms terms = gate_terms<kKind>(piece.gate[i], piece.up[i], piece.inner[i], weight);
    piece.gate[i] = terms.grad_gate;
    piece.up[i] = terms.grad_up;
    piece.inner[i] = terms.weighted;
    grad_weight += terms.grad_weight;
  }
  return grad_weight;
}

// Returns the weight's gradient.
float differentiate_row(const GateBackward& step, int64_t row, float weight) {
  float grad_weight = 0;
  Piece piece{};
  for (int col = 0; col < step.width; col += kPieceSize) {
    const int count = std::min(kPieceSize, step.width - col);
    const int64_t inner_at = row * step.width + col;
    const int64_t gate_at = inner_at + row * step.width;
    const auto load = [&](const void* matrix, int64_t first, float* values) {
      const void* data = static_cast<const std::byte*>(matrix) + first * size_of(step.dtype);
      cpu::load_row({.data = data, .dtype = step.dtype, .count = 1, .width = count}, 0, values);
    };
    const auto store = [&](void* matrix, int64_t first, const float* values) {
      if (matrix != nullptr) cpu::store_floats(values, count, matrix, step.dtype, first);
    };
    load(step.projected, gate_at, piece.gate.data());
    load(step.projected, gate_at + step.width, piece.up.data());
    if (step.upstream != nullptr) load(step.upstream, inner_at, piece.inner.data());
    with_activation(step.kind, [&]<Activation kKind>(ActivationTag<kKind>) {
      grad_weight += differentiate<kKind>(piece, count, weight);
    });
    store(step.grad_projected, gate_at, piece.gate.data());
    store(step.grad_projected, gate_at + step.width, piece.up.data());
    store(step.weighted, inner_at, piece.inner.data());
  }
  return grad_weight;
}

}  // namespace

void run_cpu(const GateBackward& step, const Context& context) {
  const Slots& slots = step.slots;
  cpu::parallel_for(slots.tokens, cpu::thread_count(context), [&](int64_t token, int /*thread*/) {
    std::vector<float> weights(slots.per_token);  // Each becomes its gradient.
    cpu::load_row(step.weights, token, weights.data());
    for (int slot = 0; slot < slots.per_token; ++slot) {
      const int row = slots.of_token(token)[slot];
      weights[slot] = slots.has_row(row) ? differentiate_row(step, row, weights[slot]) : 0;
    }
    if (step.grad_weights == nullptr) return;
    cpu::store_floats(weights.data(), slots.per_token, step.grad_weights, step.weights.dtype, token * slots.per_token);
  });
}

}  // namespace arcweld::moe
