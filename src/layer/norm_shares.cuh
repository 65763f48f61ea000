// The last step of the parameters' gradients: adding up the shares of the groups of blocks, in a fixed order.
#pragma once

#include "layer/norm_packs.cuh"

namespace arcweld::norm {

// Each group's share of a parameter's gradient.
struct Shares {
  float* values = nullptr;  // [groups, padded_width(width)]
  Output gradient;
};

inline constexpr int kShareColumns = 32;
inline constexpr int kShareThreads = 256;

// A block owns 32 columns of one parameter, the weight's blocks first. Eight threads span them, and 32 such sets take
// the groups in turn, so that a thread has only a few loads, all in flight at once.
static __global__ void __launch_bounds__(kShareThreads)
    add_shares(Shares weight, Shares bias, int weight_blocks, int groups, int width) {
  constexpr int kSpan = kShareColumns / 4;
  constexpr int kSets = kShareThreads / kSpan;
  constexpr int kDepth = 5;
  __shared__ float4 of_sets[kSets][kSpan];
  const bool is_weight = gpu::block_index() < weight_blocks;
  const Shares shares = is_weight ? weight : bias;
  const int first = (gpu::block_index() - (is_weight ? 0 : weight_blocks)) * kShareColumns;
  const int set = gpu::thread_index() / kSpan;
  const int column = first + gpu::thread_index() % kSpan * 4;
  const int64_t stride = round_up(width, kPackSize);
  gpu::await_previous_kernel();

  float4 total{};
  for (int group = set; group < groups && column < width; group += kDepth * kSets) {
    float4 terms[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int other = group + i * kSets;
      if (other < groups) terms[i] = *reinterpret_cast<const float4*>(shares.values + other * stride + column);
    }
#pragma unroll
    for (const float4& term : terms) total = plus(total, term);
  }
  of_sets[set][gpu::thread_index() % kSpan] = total;
  __syncthreads();
  if (gpu::thread_index() >= min(kShareColumns, width - first)) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_set : of_sets) sum += reinterpret_cast<const float*>(of_set)[gpu::thread_index()];
  gpu::store_float(shares.gradient.data, shares.gradient.dtype, first + gpu::thread_index(), sum);
}

}  // namespace arcweld::norm
