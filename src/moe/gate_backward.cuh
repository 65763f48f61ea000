// `GateBackward` on a few adjacent features of one row, for its own kernel and for the epilogue that fuses it.
#pragma once

#include <array>

#include "cuda/pairs.cuh"
#include "moe/gate_backward.h"

namespace arcweld::moe {

template <class T, int kSize>
class GatePack {
 public:
  using Pack = gpu::Pack<T, kSize>;

  // The gates and the ups or, if those are interleaved, two packs of pairs.
  using Projected = std::array<Pack, 2>;

  // The `col`-th pack of a row.
  ARCWELD_DEVICE GatePack(const GateBackward& step, int row, int col)
      : step_(step), col_(col), inner_at_(int64_t{row} * packs() + col) {}

  [[nodiscard]] ARCWELD_DEVICE Projected load_projected() const {
    const auto* projected = static_cast<const Pack*>(step_.projected);
    return {projected[gate_at()], projected[up_at()]};
  }

  [[nodiscard]] ARCWELD_DEVICE Pack load_upstream() const {
    return step_.upstream != nullptr ? static_cast<const Pack*>(step_.upstream)[inner_at_] : Pack{};
  }

  // Adds its share of the router weight's gradient to `grad_weight`.
  ARCWELD_DEVICE void differentiate(const Projected& projected, const Pack& upstream, float weight,
                                    float& grad_weight) const {
    Pack gate = projected[0];
    Pack up = projected[1];
    if (step_.interleaved) gpu::unzip(gate, up);
    Pack weighted;
    // Rounding inside each branch halves the registers that meet after them.
    with_gating(step_.gating, [&](const auto& kind) {
      float results[3][kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const GateTerms terms = gate_terms(kind, gate[i], up[i], upstream[i], weight);
        results[0][i] = terms.weighted;
        results[1][i] = terms.grad_gate;
        results[2][i] = terms.grad_up;
        grad_weight += terms.grad_weight;
      }
      weighted = Pack::rounded(results[0]);
      gate = Pack::rounded(results[1]);
      up = Pack::rounded(results[2]);
    });
    if (step_.weighted != nullptr) static_cast<Pack*>(step_.weighted)[inner_at_] = weighted;
    if (step_.grad_projected == nullptr) return;
    if (step_.interleaved) gpu::zip(gate, up);
    static_cast<Pack*>(step_.grad_projected)[gate_at()] = gate;
    static_cast<Pack*>(step_.grad_projected)[up_at()] = up;
  }

 private:
  [[nodiscard]] ARCWELD_DEVICE int packs() const {
    return static_cast<int>(static_cast<unsigned>(step_.width) / kSize);
  }
  [[nodiscard]] ARCWELD_DEVICE int64_t gate_at() const { return 2 * inner_at_ - (step_.interleaved ? 0 : col_); }
  [[nodiscard]] ARCWELD_DEVICE int64_t up_at() const { return gate_at() + (step_.interleaved ? 1 : packs()); }

  const GateBackward& step_;
  int col_;
  int64_t inner_at_;
};

}  // namespace arcweld::moe
