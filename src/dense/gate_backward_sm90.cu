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

  struct Lane {
    struct Inputs {
      Pack gate;
      Pack up;
    };

    [[nodiscard]] ARCWELD_DEVICE Inputs load(int row) const { return {gate.load(row), up.load(row)}; }

    ARCWELD_DEVICE void prefetch(int row) const {
      gate.prefetch(row);
      up.prefetch(row);
    }

    ARCWELD_DEVICE void operator()(int row, Pack grad, const Inputs& inputs) const {
      float results[3][gemm::kPackSize];
      with_gating(*gating, [&](const auto& kind) {
#pragma unroll
        for (int i = 0; i < gemm::kPackSize; ++i) {
          constexpr auto kBothWays = elementwise::Operation::kGateBothWays;
          const auto each = elementwise::evaluate<kBothWays>(kind, {inputs.gate[i], inputs.up[i], grad[i]}, 0);
          for (int result = 0; result < 3; ++result) results[result][i] = each[result];
        }
      });
      grad_gate.store(row, Pack::rounded(results[0]));
      grad_up.store(row, Pack::rounded(results[1]));
      activated.store(row, Pack::rounded(results[2]));
    }

    const Gating* gating;
    gemm::ColumnView<const T> gate, up;
    gemm::ColumnView<T> grad_gate, grad_up, activated;
  };

  [[nodiscard]] ARCWELD_DEVICE Lane open(const gemm::Column& column, int /*first_row*/) const {
    const auto from = [&](const auto& view, int start) { return view.from(start + column.joined, column.is_live); };
    return {&gating,           from(gate_up, 0), from(gate_up, width), from(grad_gate_up, 0), from(grad_gate_up, width),
            from(activated, 0)};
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
