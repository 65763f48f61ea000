#include <algorithm>

#include "cuda/runtime.cuh"
#include "head/columns.cuh"
#include "head/stats/row_pieces.cuh"
#include "head/stats/support.h"

namespace arcweld::head {
namespace {

constexpr int kWarps = 8;
constexpr int kLoadsInFlight = 4;

// For a warp. The order of the sum depends on H alone.
template <class Pieces>
ARCWELD_DEVICE float dot(const Operands& head, int token, int column) {
  using T = Pieces::Element;
  const T* hidden = head.hidden.row<T>(token);
  const T* weight = head.weight.row<T>(column);
  float sums[kLoadsInFlight] = {};
  for (int first = gpu::lane_index() * Pieces::kSize; first < head.width; first += kLoadsInFlight * Pieces::kWarpCols) {
    typename Pieces::Piece a[kLoadsInFlight] = {};
    typename Pieces::Piece b[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0, col = first; i < kLoadsInFlight; ++i, col += Pieces::kWarpCols) {
      if (col >= head.width) continue;
      a[i] = Pieces::load(head.hidden, hidden, col);
      b[i] = Pieces::load(head.weight, weight, col);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < Pieces::kSize; ++j) sums[i] = fmaf(a[i][j], b[i][j], sums[i]);
    }
  }
  return gpu::warp_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// `parts` blocks share a token, so that a rare long support doesn't outlast the rest. A warp owns an id at a time.
template <class Pieces>
__global__ void __launch_bounds__(kWarps* gpu::kWarpSize)
    score_ids(const __grid_constant__ Operands head, Columns columns, SortedLists supports, Records records,
              int parts) {
  gpu::await_previous_kernel();
  const int token = gpu::block_index() / parts;
  const SortedList support = supports[token];
  for (int index = gpu::block_index() % parts * kWarps + gpu::warp_index(); index < support.size;
       index += parts * kWarps) {
    const Listed entry = support.entries[index];
    const int column = head.column_of(entry.id);
    if (column < 0) continue;
    const float raw = dot<Pieces>(head, token, column) + columns.bias_at(column);
    if (gpu::lane_index() == 0)
      records.scores(token)[entry.slot] = columns.map.is_capped() ? columns.map.cap(raw) : raw;
  }
}

}  // namespace

void score_support(const FullForward& pass, const Site& site) {
  constexpr int kIdsPerPart = 128;
  constexpr int kMostParts = 4;
  const Problem& problem = pass.dense.problem;
  const int parts = std::min(ceil_div(pass.lists.scored_slots(), kIdsPerPart), kMostParts);
  with_pieces(problem, {}, [&]<class Pieces>(Pieces) {
    gpu::Stream(site).launch(score_ids<Pieces>, {int64_t{problem.tokens} * parts, kWarps * gpu::kWarpSize},
                             Operands{problem}, Columns::of(problem, problem.asked.map, 0, problem.vocab), pass.sorted,
                             pass.records, parts);
  });
}

}  // namespace arcweld::head
