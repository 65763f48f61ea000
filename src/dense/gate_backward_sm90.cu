// The epilogue of the down projection's backward. A lane has a pack of the activation's gradient, and turns it into
// those of the gate and the up.
#include "dense/launches.cuh"
#include "layer/elementwise_math.h"

namespace arcweld::dense {
namespace {

template <class T>
struct DifferentiateGate {
  using Element = T;
  using Pack = gemm::RowPack<T>;
  struct Inputs {
    Pack gate;
    Pack up;
  };

  [[nodiscard]] ARCWELD_DEVICE Inputs load(const gemm::Place& place) const {
    return {gate_up.load(place, place.column.joined), gate_up.load(place, width + place.column.joined)};
  }

  ARCWELD_DEVICE void prefetch(const gemm::Place& place) const {
    gate_up.prefetch(place, place.column.joined);
    gate_up.prefetch(place, width + place.column.joined);
  }

  ARCWELD_DEVICE void operator()(const gemm::Place& place, Pack grad, const Inputs& inputs) const {
    float grad_gate[gemm::kPackSize];
    float grad_up[gemm::kPackSize];
    float values[gemm::kPackSize];
    with_gating(gating, [&](const auto& kind) {
#pragma unroll
      for (int i = 0; i < gemm::kPackSize; ++i) {
        constexpr auto kBothWays = elementwise::Operation::kGateBothWays;
        const auto results = elementwise::evaluate<kBothWays>(kind, {inputs.gate[i], inputs.up[i], grad[i]}, 0);
        grad_gate[i] = results[0];
        grad_up[i] = results[1];
        values[i] = results[2];
      }
    });
    grad_gate_up.store(place, place.column.joined, Pack::rounded(grad_gate));
    grad_gate_up.store(place, width + place.column.joined, Pack::rounded(grad_up));
    activated.store(place, place.column.joined, Pack::rounded(values));
  }

  Gating gating;
  int width;
  gemm::RowView<const T> gate_up;
  gemm::RowView<T> grad_gate_up;
  gemm::RowView<T> activated;
};

}  // namespace

void run_sm90(const GateBackward& problem, Arena& arena, const Site& site) {
  run_with_epilogue<gemm::Major::kMN>(problem.operands, arena, site, [&]<class T>(T) {
    return DifferentiateGate<T>{problem.gating, problem.operands.parts.widths[0], view_of<const T>(problem.gate_up),
                                view_of<T>(problem.grad_gate_up), view_of<T>(problem.activated)};
  });
}

}  // namespace arcweld::dense
