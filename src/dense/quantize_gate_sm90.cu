// Back through a gated activation, straight into FP8.
//
// The gradients are worked out twice, for their maxima and for their values. That moves fewer bytes than storing them
// in 16 bits would. A block owns the same tile of the gate and of the up.
#include "dense/quantize_tiles.cuh"
#include "layer/elementwise_math.h"

namespace arcweld::dense {
namespace {

using namespace tiles;

enum Result : std::uint8_t { kGradGate, kGradUp, kActivated, kResults };

struct GateSlabs {
  Gating gating;
  Slab gate;
  Slab up;
  Matrix<const void> grad;
  const float* activated_scales;
  Matrix<std::uint8_t> activated;
};

// A thread's squares of the three inputs, a row at a time. That leaves registers for enough warps to hide the loads.
template <class T>
class GateRows {
 public:
  ARCWELD_DEVICE GateRows(const GateSlabs& slabs, const Place& place)
      : gating_(slabs.gating),
        live_rows_(place.live_rows(slabs.grad)),
        views_{place.view<const T>(slabs.gate.x), place.view<const T>(slabs.up.x), place.view<const T>(slabs.grad)} {
    prefetch(0);
  }

  // Calls `visit(i, results)`, with each result rounded to T. Outside the matrix the gradients are zeros.
  template <class Visit>
  ARCWELD_DEVICE void for_each(const Visit& visit) const {
#pragma unroll 1
    for (int i = 0; i < kPackSize; ++i) {
      Pack packs[kInputs];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) packs[input] = i < live_rows_ ? views_[input].load(i) : Pack{};
      if (i + 1 < kPackSize) prefetch(i + 1);
      Floats results[kResults];
      with_gating(gating_, [&](const auto& kind) {
#pragma unroll
        for (int j = 0; j < kPackSize; ++j) {
          constexpr auto kBothWays = elementwise::Operation::kGateBothWays;
          const auto each = elementwise::evaluate<kBothWays>(kind, {packs[0][j], packs[1][j], packs[2][j]}, 0);
          for (int result = 0; result < kResults; ++result) results[result][j] = each[result];
        }
      });
#pragma unroll
      for (Floats& result : results) widen(Pack::rounded(result), result);
      visit(i, results);
    }
  }

 private:
  using Pack = gemm::RowPack<T>;
  static constexpr int kInputs = 3;

  ARCWELD_DEVICE void prefetch(int i) const {
    if (i >= live_rows_) return;
#pragma unroll
    for (const auto& each : views_) each.prefetch(i);
  }

  const Gating& gating_;
  int live_rows_;
  gemm::ColumnView<const T> views_[kInputs];  // The gate, the up and the activation's gradient.
};

constexpr int kBlocksPerSm = 3;

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) gate_maxima_kernel(const __grid_constant__ GateSlabs slabs) {
  __shared__ Maxima::Shared shared[2];
  __shared__ float factors[kTile];
  const Place place(block_index_from_end(), slabs.grad.cols);
  const GateRows<T> rows(slabs, place);
  gpu::await_previous_kernel();
  if (Place::has_row_line()) factors[gpu::thread_index()] = factor_of(slabs.gate, place.line());
  __syncthreads();

  Maxima of_gate(shared[kGradGate]);
  Maxima of_up(shared[kGradUp]);
  rows.for_each([&](int i, const Floats(&results)[kResults]) {
    const float factor = factors[Place::own_row() + i];
    of_gate.add_row(i, results[kGradGate], factor);
    of_up.add_row(i, results[kGradUp], factor);
  });
  of_gate.raise(slabs.gate, place);
  of_up.raise(slabs.up, place);
}

struct alignas(16) Staging {
  Lines tiles[kResults];  // Upright, with each square where only its thread reads it. Then transposed.
  float inverses[2][kThreads];
  float factors[kTile];
  float activated_inverses[kTile];
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    quantize_gate_kernel(const __grid_constant__ GateSlabs slabs) {
  auto& staging = gpu::dynamic_shared<Staging>();
  const Place place(gpu::block_index(), slabs.grad.cols);
  const GateRows<T> rows(slabs, place);
  gpu::await_previous_kernel();
  const int own = gpu::thread_index();
  const bool has_row = Place::has_row_line() && place.line() < slabs.grad.rows;
  const float factor = has_row ? slabs.gate.factors[place.line()] : 1;
  const float activated_scale = has_row ? slabs.activated_scales[place.line()] : 1;
  const LineMaximum gate_maximum(slabs.gate, place);
  const LineMaximum up_maximum(slabs.up, place);
  if (Place::has_row_line()) {
    staging.factors[own] = factor;
    staging.activated_inverses[own] = has_row ? __frcp_rn(activated_scale) : 0;
  }
  staging.inverses[kGradGate][own] = gate_maximum.inverse_scale(slabs.gate, place);
  staging.inverses[kGradUp][own] = up_maximum.inverse_scale(slabs.up, place);
  __syncthreads();

  const auto upright = [&](int result, int i) -> uint2& {
    return staging.tiles[result][Place::own_row() + i][Place::own_col() / kPackSize];
  };
  const Quantizer quantize_gate(slabs.gate, place, staging.inverses[kGradGate]);
  const Quantizer quantize_up(slabs.up, place, staging.inverses[kGradUp]);
  rows.for_each([&](int i, Floats(&results)[kResults]) {
    const int row = Place::own_row() + i;
    upright(kActivated, i) = to_e4m3(results[kActivated], staging.activated_inverses[row]);
    upright(kGradGate, i) = quantize_gate(i, results[kGradGate], staging.factors[row]);
    upright(kGradUp, i) = quantize_up(i, results[kGradUp], staging.factors[row]);
  });

  // Every thread has taken its square of a tile before any overwrites that. Each store has a barrier inside it.
  Square squares[kResults];
  const auto take = [&](int result) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) squares[result][i] = upright(result, i);
  };
  take(kGradGate);
  __syncthreads();
  take(kGradUp);
  store_transposed(squares[kGradGate], place, staging.tiles[kGradGate], slabs.gate.transposed.values);
  take(kActivated);
  store_transposed(squares[kGradUp], place, staging.tiles[kGradUp], slabs.up.transposed.values);
  store_transposed(squares[kActivated], place, staging.tiles[kActivated], slabs.activated);
}

}  // namespace

void run_sm90(const QuantizeGate& problem, Arena& arena, const Site& site) {
  const Matrix<const void>& grad = problem.grad_activated.matrix;
  const bool has_upright = problem.upright.scales != nullptr;
  const int width = grad.cols;
  const int maxima_count = problem.gate_up.cols + (has_upright ? grad.rows : 0);
  auto* const maxima = arena.take<float>(maxima_count);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  clear_maxima(stream, maxima, maxima_count);
  gpu::with_16_bit_type(problem.grad_activated.dtype, [&]<class T>(T) {
    const auto half_from = [&](int first) {
      Slab slab{
          .x = {static_cast<const T*>(problem.gate_up.data) + first, grad.rows, width, problem.gate_up.row_stride},
          .factors = problem.factors,
          .row_maxima = has_upright ? maxima + problem.gate_up.cols : nullptr,
          .col_maxima = maxima + first,
          .transposed = {problem.transposed.values.row_range(first, width), problem.transposed.scales + first},
          .upright = {}};
      if (has_upright) slab.upright = {problem.upright.values.col_range(first, width), problem.upright.scales};
      return slab;
    };
    const GateSlabs slabs{problem.gating,           half_from(0),     half_from(width), grad,
                          problem.activated_scales, problem.activated};
    stream.launch(gate_maxima_kernel<T>, grid_over(grad.rows, width), slabs);
    gpu::Grid grid = grid_over(problem.activated.cols, width);
    grid.shared_bytes = sizeof(Staging);
    stream.launch(quantize_gate_kernel<T>, grid, slabs);
  });
}

}  // namespace arcweld::dense
