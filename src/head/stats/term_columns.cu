#include "head/stats/block_sort.cuh"
#include "head/stats/team.h"
#include "head/stats/term_columns.cuh"

namespace arcweld::head {
namespace {

constexpr int kThreads = 256;
constexpr int kSortingThreads = 1024;

// A warp owns a token. It counts its terms in their columns, or puts them there.
template <bool kPlaces>
__global__ void __launch_bounds__(kThreads) scatter_terms(ListedDz listed, TermColumns columns) {
  gpu::await_previous_kernel();
  const int token = gpu::warp_index_in_grid();
  if (token >= listed.terms.rows) return;
  team::for_each(listed.rows[token].terms, [&](int index) {
    const Term term = *listed.terms.at(token, index);
    if constexpr (kPlaces) {
      columns.terms[atomicAdd(&columns.ends[term.index], 1)] = {term.dz, token};
    } else {
      atomicAdd(&columns.sizes[term.index], 1);
    }
  });
}

// A thread owns a column, and leaves its end at its start. A warp makes room for its columns together.
__global__ void __launch_bounds__(kThreads) make_room(TermColumns columns) {
  gpu::await_previous_kernel();
  const int column = gpu::block_index() * kThreads + gpu::thread_index();
  const int size = column < columns.columns ? columns.sizes[column] : 0;
  const bool is_crowded = size > TermColumns::kFewTerms;
  const int few_so_far = gpu::warp_inclusive_sum(is_crowded ? 0 : size);
  constexpr int kLast = gpu::kWarpSize - 1;
  unsigned long long start = 0;
  if (gpu::lane_index() == kLast && few_so_far > 0) start = atomicAdd(&columns.totals->terms, few_so_far);
  start = __shfl_sync(gpu::kAllLanes, start, kLast) + few_so_far - size;
  if (is_crowded) {
    start = atomicAdd(&columns.totals->terms, size);
    columns.crowded[atomicAdd(&columns.totals->crowded, 1)] = column;
  }
  if (column < columns.columns) columns.ends[column] = start;
}

// A block owns a crowded column at a time.
__global__ void __launch_bounds__(kSortingThreads) sort_crowded(TermColumns columns) {
  constexpr int kRoom = 4096;
  __shared__ Term room[kRoom];
  gpu::await_previous_kernel();
  for (int index = gpu::block_index(); index < columns.totals->crowded; index += gpu::block_count()) {
    const int column = columns.crowded[index];
    block_sort(columns.of(column), columns.sizes[column], room);
  }
}

}  // namespace

void TermColumns::fill(const gpu::Stream& stream, const ListedDz& listed) const {
  const gpu::Grid by_token{ceil_div(listed.terms.rows, kThreads / gpu::kWarpSize), kThreads};
  stream.zero(totals, sizeof(Totals));
  stream.zero(sizes, sizeof(int) * columns);
  stream.launch(scatter_terms<false>, by_token, listed, *this);
  stream.launch(make_room, {ceil_div(columns, kThreads), kThreads}, *this);
  stream.launch(scatter_terms<true>, by_token, listed, *this);
  stream.launch(sort_crowded, {2 * int64_t{gpu::multiprocessor_count(stream.device())}, kSortingThreads}, *this);
}

}  // namespace arcweld::head
