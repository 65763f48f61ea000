// The gated delta rule on a GPU: one kernel for any number of tokens. The state's traffic is all that counts.
#include <utility>

#include "cuda/runtime.cuh"
#include "decode/gated_delta_tile.cuh"
#include "decode/gated_delta_tokens.cuh"

namespace arcweld::delta {
namespace {

constexpr int kTokenBarrier = 0;

constexpr Tiling tiling_for(Access access, int keys) {
  if (access == Access::kAlongKeys) {
    return {.access = access, .keys = keys, .key_lanes = 32, .key_warps = 1, .own_values = 4, .value_warps = 8};
  }
  return {.access = access, .keys = keys, .key_lanes = 4, .key_warps = 8, .own_values = 4, .value_warps = 1};
}

constexpr int block_threads(Tiling tiling) { return tiling.threads() + kReaderWarps * gpu::kWarpSize; }

// The part of the problem that a block owns.
struct Job {
  ARCWELD_DEVICE Job(const Problem& problem, unsigned tile_values) {
    const unsigned tiles = ceil_div(static_cast<unsigned>(problem.value_size), tile_values);
    const unsigned heads = problem.value_heads;
    first_value = static_cast<int>(blockIdx.x % tiles * tile_values);
    values = min(problem.value_size - first_value, static_cast<int>(tile_values));
    head = static_cast<int>(blockIdx.x / tiles % heads);
    sequence = static_cast<int>(blockIdx.x / tiles / heads);
    batch = problem.sequences.batch(sequence);
  }

  int first_value;
  int values;
  int head;
  int sequence;
  int batch;
};

template <class State, Tiling kTiling>
struct Shared {
  // The readers fill one while the tile uses the other.
  Token<kTiling.keys> tokens[2];
  Tile<State, kTiling>::Partials of_k;
  Tile<State, kTiling>::Partials of_q;
};

ARCWELD_DEVICE void clear_uncovered_tokens(const Problem& problem, const Job& job) {
  gpu::await_previous_kernel();
  if (gpu::thread_index() >= job.values) return;
  const auto clear = [&](int begin, int end) {
#pragma unroll 1
    for (int token = begin; token < end; ++token) {
      const int64_t offset = problem.out.offset(0, token, job.head, job.first_value + gpu::thread_index());
      gpu::store_float(problem.out.data, problem.out.dtype, offset, 0);
    }
  };
  const Span covered = problem.sequences.covered();
  clear(0, covered.begin);
  clear(covered.end, problem.sequences.tokens);
}

template <class State, Tiling kTiling>
ARCWELD_DEVICE void read_tokens(const Problem& problem, const Job& job, Shared<State, kTiling>& shared) {
  const TokenReader<kTiling.keys> reader(problem, job.batch, job.head, job.first_value, job.values);
  gpu::await_previous_kernel();
  const Span span = problem.sequences.span(job.sequence);
#pragma unroll 1
  for (int token = span.begin; token < span.end; ++token) {
    reader.read(token, shared.tokens[token & 1]);
    gpu::named_sync<block_threads(kTiling)>(kTokenBarrier);
  }
}

template <class State, Tiling kTiling>
ARCWELD_DEVICE void advance_state(const Problem& problem, const Job& job, Shared<State, kTiling>& shared) {
  Tile<State, kTiling> tile(problem, gpu::warp_index() - kReaderWarps, job.first_value);
  const Sequences& sequences = problem.sequences;
  const int value = job.first_value + tile.value_in_tile();
  const auto corner = [&](const States& states, int slot, int step) {
    return static_cast<State*>(states.data) + states.offset(slot, step, job.head, tile.first_key(), value);
  };
  State* state = gpu::computed_here(corner(problem.pool, 0, 0));
  __builtin_assume(__isGlobal(state));
  const int64_t out = problem.out.offset(job.batch, 0, job.head, value);

  gpu::await_previous_kernel();
  const int64_t slot = sequences.slot(job.sequence);
  state += slot * problem.pool.slot_stride;
  tile.load(state, problem.pool, sequences.has_state(slot));
  const Span span = sequences.span(job.sequence);
  const bool is_live = span.is_valid && sequences.has_state(slot);
  const float filler = span.is_valid && sequences.is_padding(slot) ? 0 : kNaN;

#pragma unroll 1
  for (int index = span.begin; index < span.end; ++index) {
    const int step = index - span.begin;
    const bool is_last = index + 1 == span.end;
    gpu::named_sync<block_threads(kTiling)>(kTokenBarrier);
    const auto& token = shared.tokens[index & 1];
    const Gates gates = token.gates;
    auto column = tile.project(token.k, shared.of_k);
#pragma unroll
    for (int j = 0; j < kTiling.own_values; ++j) {
      column.values[j] = correction(token.v[tile.value_in_tile() + j], column.values[j], gates);
    }
    tile.update(token.k, column, gates);
    if (is_live && is_last && problem.update_state) tile.store(state, problem.pool);
    if (is_live && step < problem.steps) {
      tile.store(corner(problem.step_states, job.sequence, step), problem.step_states);
    }
    tile.for_each_once(tile.project(token.q, shared.of_q), [&](int j, float result) {
      const int64_t offset = out + problem.out.offset(0, index, 0, j);
      gpu::store_float(problem.out.data, problem.out.dtype, offset, is_live ? result : filler);
    });
    if (is_last) break;
    tile.round();
  }
}

// A block owns a tile of one head of one sequence, for all of its tokens. Its first warps read the tokens, one ahead
// of the others, which hold the tile. With cu_seqlens, the blocks of one more sequence own the tokens that are in none.
template <class State, Access kAccess, int kKeys>
__global__ void __launch_bounds__(block_threads(tiling_for(kAccess, kKeys)),
                                  kKeys == 128 && kAccess != Access::kStrided ? 3 : 1)
    delta_rule_kernel(const __grid_constant__ Problem problem) {
  constexpr Tiling kTiling = tiling_for(kAccess, kKeys);
  __shared__ Shared<State, kTiling> shared;
  const Job job(problem, kTiling.values());
  if (job.sequence == problem.sequences.count) return clear_uncovered_tokens(problem, job);
  if (gpu::warp_index() < kReaderWarps) return read_tokens(problem, job, shared);
  advance_state(problem, job, shared);
}

template <class State>
bool allows(const Problem& problem, const States& states, Tiling tiling) {
  const bool is_along_keys = tiling.access == Access::kAlongKeys;
  const int size = is_along_keys ? kRunSize : tiling.own_values;
  const int64_t inner = is_along_keys ? states.key_stride : states.value_stride;
  const int64_t outer = is_along_keys ? states.value_stride : states.key_stride;
  return inner == 1 && std::in_range<int>(outer) && is_aligned(states.data, size * sizeof(State)) &&
         (outer | states.head_stride | states.step_stride | states.slot_stride) % size == 0 &&
         problem.key_size % kRunSize == 0 && problem.value_size % tiling.own_values == 0;
}

template <class State, Tiling kTiling>
void launch(const Problem& problem, const gpu::Stream& stream) {
  const int64_t sequences = problem.sequences.count + (problem.sequences.is_packed() ? 1 : 0);
  const int64_t blocks = sequences * problem.value_heads * ceil_div(problem.value_size, kTiling.values());
  stream.launch(delta_rule_kernel<State, kTiling.access, kTiling.keys>, {blocks, block_threads(kTiling)}, problem);
}

template <class State, int kKeys>
void launch_best(const Problem& problem, const gpu::Stream& stream) {
  constexpr Tiling kAlongKeys = tiling_for(Access::kAlongKeys, kKeys);
  constexpr Tiling kAlongValues = tiling_for(Access::kAlongValues, kKeys);
  const auto suits = [&](Tiling tiling) {
    return allows<State>(problem, problem.pool, tiling) &&
           (problem.steps == 0 || allows<State>(problem, problem.step_states, tiling));
  };
  if (suits(kAlongKeys)) return launch<State, kAlongKeys>(problem, stream);
  if (suits(kAlongValues)) return launch<State, kAlongValues>(problem, stream);
  launch<State, tiling_for(Access::kStrided, kKeys)>(problem, stream);
}

}  // namespace

void run_cuda(const Problem& problem, Device device, const Context& context, bool dependent_launch) {
  constexpr int kUsualKeySize = 128;
  const gpu::Stream stream(device, context, dependent_launch);
  const auto run = [&]<class State>(State) {
    if (problem.key_size <= kUsualKeySize) return launch_best<State, kUsualKeySize>(problem, stream);
    launch_best<State, kMaxKeySize>(problem, stream);
  };
  problem.state_dtype == DType::kFloat32 ? run(float{}) : run(gpu::BFloat16{});
}

}  // namespace arcweld::delta
