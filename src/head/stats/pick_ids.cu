#include "head/stats/pick_ids.cuh"

namespace arcweld::head {
namespace {

constexpr int kThreads = 256;

// A thread owns a bucket of a packed row.
__global__ void __launch_bounds__(kThreads) find_starts(PickIds pick, LiveTokens live) {
  gpu::await_previous_kernel();
  const int bucket = gpu::block_index() % pick.starts.rows;
  const int row = gpu::block_index() / pick.starts.rows * kThreads + gpu::thread_index();
  if (row >= live.summary->count) return;
  const int first_col = min(bucket * pick.bucket_cols, pick.columns);
  pick.starts.at(bucket)[row] = pick.ids[live.token_of_row[row]].lower_bound(pick.first_id + first_col);
}

}  // namespace

void PickIds::index(const gpu::Stream& stream, const LiveTokens& live) const {
  stream.launch(find_starts, {int64_t{starts.rows} * ceil_div(live.capacity, kThreads), kThreads}, *this, live);
}

}  // namespace arcweld::head
