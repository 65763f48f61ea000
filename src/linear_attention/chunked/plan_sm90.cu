#include <algorithm>

#include "cuda/floats.cuh"
#include "cuda/reduce.cuh"
#include "linear_attention/bounds.cuh"
#include "linear_attention/chunked/plan.cuh"

namespace arcweld::chunked {
namespace {

constexpr int kThreads = 256;
constexpr int kMostResults = 5;
constexpr int kTokensPerBlock = 16;

ARCWELD_DEVICE int64_t bound(const Sequences& sequences, int index) {
  return sequences.bounds.is_given() ? sequences.bounds[index] : int64_t{index} * sequences.length;
}

// The sum of all earlier threads' values.
ARCWELD_DEVICE int block_exclusive_sum(int value) {
  __shared__ int totals[kThreads / gpu::kWarpSize];
  int sum = gpu::warp_inclusive_sum(value);
  if (gpu::lane_index() == gpu::kWarpSize - 1) totals[gpu::warp_index()] = sum;
  __syncthreads();
  for (int warp = 0; warp < gpu::warp_index(); ++warp) sum += totals[warp];
  return sum - value;
}

// The chunk's sequence is the last that starts at or before it.
ARCWELD_DEVICE Chunk find_chunk(const Span* spans, int count, int index) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    const int middle = high - (high - low) / 2;
    if (spans[middle].first_chunk <= index) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return spans[low].chunk(index - spans[low].first_chunk);
}

// One block. A thread owns a run of sequences, and then every kThreads-th chunk.
__global__ void __launch_bounds__(kThreads) cut_into_chunks(const Sequences sequences, const Plan plan) {
  gpu::await_previous_kernel();
  const auto given = [&](int index) { return bound(sequences, index); };
  const bool is_bad = gpu::are_bad_bounds(given, sequences.count, sequences.tokens);
  const auto start = [&](int index) { return is_bad ? 0 : static_cast<int>(given(index)); };

  const int run = ceil_div(sequences.count, kThreads);
  const int first = min(gpu::thread_index() * run, sequences.count);
  const int end = min(first + run, sequences.count);
  int chunks = 0;
  for (int index = first; index < end; ++index) chunks += ceil_div(start(index + 1) - start(index), kChunk);
  chunks = block_exclusive_sum(chunks);
  for (int index = first; index < end; ++index) {
    const Span span{start(index), start(index + 1) - start(index), chunks};
    plan.spans[index] = span;
    chunks += span.chunk_count();
  }
  if (gpu::thread_index() == kThreads - 1) *plan.coverage = {start(0), start(sequences.count), chunks, is_bad};
  __syncthreads();

  const int needed = plan.coverage->chunks;
  for (int index = gpu::thread_index(); index < plan.most_chunks; index += kThreads) {
    plan.chunks[index] = index < needed ? find_chunk(plan.spans, sequences.count, index) : Chunk{0, kChunk};
  }
}

struct Results {
  TokenResult each[kMostResults];
};

// A block owns a run of tokens.
__global__ void __launch_bounds__(kThreads)
    fill_outside(const __grid_constant__ Results results, const Coverage* covered, int tokens, float if_bad) {
  gpu::await_previous_kernel();
  const Coverage coverage = *covered;
  const float value = coverage.are_bounds_bad ? if_bad : 0;
  const int first = gpu::block_index() * kTokensPerBlock;
  for (int token = first; token < min(first + kTokensPerBlock, tokens); ++token) {
    if (token >= coverage.first_token && token < coverage.end_token) continue;
    for (const auto& [tensor, heads, width] : results.each) {
      if (tensor.data == nullptr) continue;
      for (uint32_t index = threadIdx.x; index < static_cast<uint32_t>(heads) * width; index += kThreads) {
        gpu::store_float(tensor.data, tensor.dtype, tensor.offset(token, index / width) + index % width, value);
      }
    }
  }
}

}  // namespace

Plan Plan::take(Arena& arena, const Sequences& sequences) {
  const int64_t if_packed =
      std::min<int64_t>((sequences.tokens + int64_t{sequences.count} * (kChunk - 1)) / kChunk, sequences.tokens);
  const int64_t most =
      sequences.bounds.is_given() ? if_packed : int64_t{sequences.count} * ceil_div(sequences.length, kChunk);
  return {static_cast<int>(most), arena.take<Chunk>(most), arena.take<Span>(sequences.count), arena.take<Coverage>(1)};
}

void make_plan(const gpu::Stream& stream, const Sequences& sequences, const Plan& plan,
               std::initializer_list<TokenResult> results, float if_bad) {
  stream.launch(cut_into_chunks, {.blocks = 1, .threads = kThreads}, sequences, plan);
  if (!sequences.bounds.is_given()) return;
  Results listed{};
  std::ranges::copy(results, std::begin(listed.each));
  stream.launch(fill_outside, {.blocks = ceil_div(sequences.tokens, kTokensPerBlock), .threads = kThreads}, listed,
                plan.coverage, sequences.tokens, if_bad);
}

}  // namespace arcweld::chunked
