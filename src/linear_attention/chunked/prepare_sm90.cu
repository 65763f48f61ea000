// The part of the delta rule that doesn't depend on the states, for all chunks at once.
//
// A block is one warpgroup. It owns one chunk of one key head, and takes that one's value heads in turn. The solve
// leaves T^T in its accumulators, and that is the left operand of both Y and M^T.
#include "linear_attention/chunked/gates.cuh"
#include "linear_attention/chunked/launches.cuh"
#include "linear_attention/chunked/triangle.cuh"

namespace arcweld::chunked {
namespace {

constexpr int kThreads = gpu::kWarpgroupSize;
constexpr int kResidentBlocks = 4;

constexpr int kWarps = kThreads / gpu::kWarpSize;

struct HeadGates {
  float log_decays[kChunk];
  float betas[kChunk];
};

struct Shared {
  Wide q;
  Wide k;
  union {
    struct {
      Triangle system;  // -strict_lower(beta D * K K^T).
      Triangle scores;  // D * Q K^T.
    } triangles;
    Wide staging;
  };
  HeadGates gates[kWarps];  // Each warp reads one head's.
  float inverse_norms[2][kChunk];
  float to_end[kChunk];  // D[63], times k's inverse norm.
  gpu::Barrier landed;
};

ARCWELD_DEVICE void read_gates(HeadGates& shared, const Gates& gates, const Chunk& chunk, int head,
                               Solution* solution) {
  const auto tokens = TokenGates::read(gates, chunk, head);
  float logs[kTokensPerLane];
#pragma unroll
  for (int index = 0; index < kTokensPerLane; ++index) {
    const int row = lane_token(index);
    const TokenGates& own = tokens[index];
    const float beta = solution == nullptr ? own.beta : own.nonzero_beta();
    logs[index] = own.log_decay * kLog2E;
    shared.betas[row] = beta;
    if (solution == nullptr) continue;
    solution->derivatives.a[row] = own.by_a;
    solution->derivatives.a_log[row] = own.by_a_log;
    solution->derivatives.b[row] = own.by_b * fast_reciprocal(beta * beta);
  }
  running_sums(logs);
#pragma unroll
  for (int index = 0; index < kTokensPerLane; ++index) shared.log_decays[lane_token(index)] = logs[index];
}

ARCWELD_DEVICE float inverse_norm(Wide& vectors, int row) {
  float sums[2] = {};
#pragma unroll
  for (int col = 0; col < kHeadSize; col += Wide::kPieceCols) {
    const uint4 piece = vectors.piece(row, col);
    float& sum = sums[col / Wide::kPieceCols % 2];
    sum = add_dot(sum, piece, piece);
  }
  return delta::inverse_norm(sums[0] + sums[1]);
}

// A thread has a row of q or of k.
ARCWELD_DEVICE void write_decays(Shared& shared, const HeadGates& gates, float scale, Decays& decays,
                                 Solution* solution) {
  const int is_key = gpu::thread_index() / kChunk;
  const int row = gpu::thread_index() % kChunk;
  const float norm = shared.inverse_norms[is_key][row];
  const float log = gates.log_decays[row];
  if (solution != nullptr) solution->derivatives.inverse_norms[is_key][row] = norm;
  if (is_key != 0) {
    decays.of_key[row] = fast_exp2(log) * norm;
    shared.to_end[row] = Decays::between(gates.log_decays[kChunk - 1], log) * norm;
  } else {
    decays.of_query[row] = fast_exp2(log) * norm * scale;
    decays.log[row] = log;
  }
}

ARCWELD_DEVICE void fill_triangles(Shared& shared, const HeadGates& gates, int warp, SquareSums& scores,
                                   SquareSums& overlaps, float scale) {
  const ByRow logs(gates.log_decays);
  const ByRow query_norms(shared.inverse_norms[0]);
  const ByRow key_norms(shared.inverse_norms[1]);
  const ByRow betas(gates.betas);
  const auto weight = [&](int r, int c) {
    const int col = SquareSums::col(c);
    return Decays::between(logs[r], gates.log_decays[col]) * shared.inverse_norms[1][col];
  };
#pragma unroll
  for (int col = 0; col < kBlocksPerSide; ++col) {
    if (col > warp) break;
    shared.triangles.system.fill(warp, col, [&](int r, int c) {
      return if_lower(-betas[r] * key_norms[r] * overlaps.at(r, c) * weight(r, c), r, c, 1);
    });
    shared.triangles.scores.fill(warp, col, [&](int r, int c) {
      return if_lower(scale * query_norms[r] * scores.at(r, c) * weight(r, c), r, c, 0);
    });
  }
}

ARCWELD_DEVICE void prepare_head(Shared& shared, const HeadGates& gates, int warp, float scale, Transition& transition,
                                 Solution* solution) {
  SquareSums scores;
  SquareSums overlaps;
  mma(scores, shared.q, transposed(shared.k));
  mma(overlaps, shared.k, transposed(shared.k));
  write_decays(shared, gates, scale, transition.decays, solution);
  await(scores, overlaps);
  fill_triangles(shared, gates, warp, scores, overlaps, scale);
  shared.triangles.system.invert_diagonal(warp);
  __syncthreads();

  SquareSums inverse = shared.triangles.system.inverse(warp);
  SquareSums unscaled = shared.triangles.scores.multiply(warp, inverse);
  const ByRow betas(gates.betas);
  const auto attention = SquareRegisters::of([&](int r, int c) { return betas[r] * unscaled.at(r, c); });
  inverse.transform([&](float value, int r, int /*c*/) { return betas[r] * value; });
  __syncthreads();

  Square& staging = shared.staging.panel(0);
  attention.save(transition.attention, staging);
  if (solution != nullptr) {
    const auto solver = SplitMatrix<kChunk>::of([&](int r, int c) { return inverse.at(r, c); });
    solver.high.save(solution->solver[0], staging);
    solver.low.save(solution->solver[1], staging);
  }
  const ByColumn to_end(shared.to_end);
  const auto weights = SplitMatrix<kChunk>::of([&](int r, int c) { return inverse.at(r, c) * to_end[c]; });
  WideSums writers;
  mma(writers, weights.high, shared.k);
  mma_add(writers, weights.low, shared.k);
  await(writers);
  WideRegisters::rounded(writers).save(transition.writers, shared.staging);
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    prepare_chunks(const __grid_constant__ Problem problem, const __grid_constant__ Work work) {
  auto& shared = gpu::dynamic_shared<Shared>();
  const int warp = gpu::uniform_warp_index();
  const int chunk_index = gpu::block_index() / problem.key_heads;
  const int key_head = gpu::block_index() % problem.key_heads;
  if (gpu::thread_index() == 0) {
    shared.landed.init(1);
    gpu::publish_shared_to_tma();
  }
  __syncthreads();
  gpu::await_previous_kernel();
  const Chunk chunk = work.plan.chunks[chunk_index];
  if (chunk.is_empty()) return;
  if (warp == kWarps - 1 && gpu::elect_one()) {
    shared.landed.arrive_expecting(sizeof(shared.q) + sizeof(shared.k));
    work.q.load(shared.q, chunk, key_head, shared.landed);
    work.k.load(shared.k, chunk, key_head, shared.landed);
  }
  __syncwarp();

  const int first_head = key_head * problem.group_size;
  const int64_t first_record = work.records.index(chunk_index, first_head);
  const auto solution_of = [&](int turn) {
    return work.records.solutions == nullptr ? nullptr : &work.records.solutions[first_record + turn];
  };
  for (int turn = 0; turn < problem.group_size; ++turn) {
    if (turn % kWarps == 0 && turn + warp < problem.group_size) {
      read_gates(shared.gates[warp], problem.gates, chunk, first_head + turn + warp, solution_of(turn + warp));
    }
    if (turn == 0) {
      shared.landed.wait(0);
      const int is_key = gpu::thread_index() / kChunk;
      const int row = gpu::thread_index() % kChunk;
      shared.inverse_norms[is_key][row] = problem.l2norm ? inverse_norm(is_key != 0 ? shared.k : shared.q, row) : 1;
    }
    __syncthreads();
    prepare_head(shared, shared.gates[turn % kWarps], warp, problem.scale,
                 work.records.transitions[first_record + turn], solution_of(turn));
  }
}

}  // namespace

void prepare(const gpu::Stream& stream, const Problem& problem, const Work& work) {
  const gpu::Grid grid{.blocks = int64_t{work.plan.most_chunks} * problem.key_heads,
                       .threads = kThreads,
                       .shared_bytes = sizeof(Shared)};
  stream.launch(prepare_chunks, grid, problem, work);
}

}  // namespace arcweld::chunked
