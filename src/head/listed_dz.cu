#include "cuda/floats.cuh"
#include "head/listed_dz.cuh"

namespace arcweld::head {
namespace {

constexpr int kRows = LiveTokens::kRowsPerBiasTerm;

// A block owns the packed rows of one row of the bias's terms, and a warp one of them.
__global__ void __launch_bounds__(kRows* gpu::kWarpSize)
    overwrite_dz(ListedDz listed, LiveTokens live, Slab slab, DType dtype) {
  gpu::await_previous_kernel();
  const int row = gpu::warp_index_in_grid();
  const bool is_live = row < live.summary->count;
  const int token = is_live ? live.token_of_row[row] : 0;
  const int terms = is_live ? listed.rows[token].terms : 0;
  const float scale = live.summary->dz_scale;
  const auto for_each_term = [&](const auto& visit) {
    for (int index = gpu::lane_index(); index < terms; index += gpu::kWarpSize) {
      const Term term = *listed.terms.at(token, index);
      if (const int col = term.index - slab.first; col >= 0 && col < slab.cols) visit(index, col, term.dz);
    }
  };

  for_each_term([&](int /*index*/, int col, float dz) {
    gpu::store_float(slab.dz, dtype, int64_t{row} * slab.pitch + col, dz * scale);
  });
  if (slab.bias_terms.data == nullptr) return;
  // The rows take turns, so that the sums have one order.
  for (int turn = 0; turn < kRows; ++turn) {
    if (turn == gpu::warp_index()) {
      for_each_term([&](int index, int col, float /*dz*/) {
        *slab.bias_terms.at(gpu::block_index(), col) += *listed.excess.at(token, index) * scale;
      });
    }
    __syncthreads();
  }
}

}  // namespace

void write_terms(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, const Slab& slab) {
  stream.launch(overwrite_dz, {ceil_div(live.capacity, kRows), kRows * gpu::kWarpSize}, pass.listed, live, slab,
                pass.problem.hidden.dtype);
}

}  // namespace arcweld::head
