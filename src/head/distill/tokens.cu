#include <array>
#include <bit>

#include "cuda/reduce.cuh"
#include "head/distill/tokens.cuh"
#include "head/number_tokens.cuh"

namespace arcweld::head::distill {
namespace {

constexpr int kThreads = 256;

struct ForwardReader {
  softmax::LiveRows live;

  ARCWELD_DEVICE Entry<std::byte> operator()(int token) const { return {live[token]}; }
};

struct BackwardReader {
  softmax::LiveRows live;
  Upstream upstream;

  ARCWELD_DEVICE Entry<Slopes> operator()(int token) const {
    const Slopes slopes = upstream.slopes(token, live);
    return {!slopes.are_zero(), upstream.objective.bound(slopes), slopes};
  }
};

// A warp owns a token. The order of the merges depends on the number of chains alone, so on V alone.
template <class Sums>
__global__ void __launch_bounds__(kThreads)
    conclude_tokens(const __grid_constant__ Results results, LiveTokens live, Matrix<Sums> chains) {
  gpu::await_previous_kernel();
  const int token = gpu::warp_index_in_grid();
  if (token >= live.capacity) return;

  Sums total;
  if (const int row = live.row_of_token[token]; row >= 0) {
    for (int chain = gpu::lane_index(); chain < chains.cols; chain += gpu::kWarpSize) {
      results.objective.merge(total, chains.at(row)[chain]);
    }
    gpu::butterfly_inwards([&](gpu::Peer peer) {
      auto words = std::bit_cast<std::array<float, sizeof(Sums) / sizeof(float)>>(total);
      for (float& word : words) word = peer(word);
      results.objective.merge(total, std::bit_cast<Sums>(words));
    });
  }
  if (gpu::lane_index() == 0) results.conclude(token, total);
}

// A thread owns a token.
template <class Sums>
__global__ void __launch_bounds__(kThreads) conclude_shards(const __grid_constant__ Results results) {
  gpu::await_previous_kernel();
  const int token = gpu::block_index() * kThreads + gpu::thread_index();
  if (token < results.live.count()) results.merge_ranks<Sums>(token);
}

}  // namespace

void number_unmasked(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, std::byte* unused) {
  number_tokens(stream, ForwardReader{pass.problem.reducer.live}, live, unused);
}

void number_reached(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, Slopes* slopes) {
  number_tokens(stream, BackwardReader{pass.problem.reducer.live, pass.upstream}, live, slopes);
}

template <class Sums>
void merge_chains(const gpu::Stream& stream, const Results& results, const LiveTokens& live,
                  const Matrix<Sums>& chains) {
  stream.launch(conclude_tokens<Sums>, {ceil_div(live.capacity, kThreads / gpu::kWarpSize), kThreads}, results, live,
                chains);
}

template <class Sums>
void merge_ranks(const gpu::Stream& stream, const Results& results) {
  stream.launch(conclude_shards<Sums>, {ceil_div(results.live.count(), kThreads), kThreads}, results);
}

template void merge_chains(const gpu::Stream&, const Results&, const LiveTokens&, const Matrix<Summary>&);
template void merge_chains(const gpu::Stream&, const Results&, const LiveTokens&, const Matrix<MixtureSums>&);
template void merge_ranks<Summary>(const gpu::Stream&, const Results&);
template void merge_ranks<MixtureSums>(const gpu::Stream&, const Results&);

}  // namespace arcweld::head::distill
