#include "head/stats/tails.cuh"

namespace arcweld::head {
namespace {

constexpr int kThreads = 256;

// A warp owns a packed row. The order of the merges depends on the number of chains alone.
__global__ void __launch_bounds__(kThreads)
    merge_tails(Matrix<Tail> tails, LiveTokens live, const TokenSlopes* rows, Records records) {
  gpu::await_previous_kernel();
  const int row = gpu::warp_index_in_grid();
  if (row >= live.summary->count) return;
  const ScoreMap map{.log2_factor = rows[row].log2_factor};
  Tail total;
  team::for_each(tails.cols, [&](int chain) { total.merge(*tails.at(row, chain), map); });
  gpu::butterfly_inwards(
      [&](gpu::Peer peer) { total.merge({peer(total.max), peer(total.rest), peer(total.squares)}, map); });
  if (gpu::lane_index() == 0) records.tails()[live.token_of_row[row]] = total;
}

}  // namespace

void ChainTails::finish(const gpu::Stream& stream, const LiveTokens& live, const TokenSlopes* rows,
                        const Records& records) const {
  stream.launch(merge_tails, {ceil_div(live.capacity, kThreads / gpu::kWarpSize), kThreads}, tails, live, rows,
                records);
}

}  // namespace arcweld::head
