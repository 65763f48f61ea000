// The gradients of q, k and the gates, for all chunks at once, from the states and their gradients.
//
// A block owns one chunk of one key head, and takes its value heads in turn. Queries and keys read the state and the
// earlier updates alike, so its two warpgroups, the sides, run the same products:
//
//   side 0:  dQ +=  e dO S^T + P0 K      P0 =  lower(D * dO U^T)
//   side 1:  dK += -e dR S^T + P1 K      P1 = -strict_lower(D * dR U^T)
//
// The keys also write: dK += D[63] U dS'^T + P0^T Q + P1^T K. Each side first recomputes one slice of U.
#include "linear_attention/chunked/gate_gradients.cuh"
#include "linear_attention/chunked/launches.cuh"

namespace arcweld::chunked {
namespace {

constexpr int kThreads = kSides * gpu::kWarpgroupSize;
constexpr int kQueries = 0;
constexpr int kKeys = 1;
static_assert(kSides == kSlices);

// A head's loads are in two groups. The next head's early ones start as soon as U is known.
struct Shared {
  Wide vectors[kSides];  // Q and K.
  struct {
    StateImage state;
    Wide v;
    Square solver[2];
  } early;
  struct {
    Wide upstream[kSides];  // dO and dR. In the end, the staging for results.
    StateImage grad_state;
  } late;
  Square updates[kSlices][2];  // U^T, as a high and a low part.
  Square pairs[kSides];        // P0 and P1.
  struct Factors {
    Decays decays;
    Derivatives derivatives;
  } factors[2];  // Of the heads by turns.
  GateTerms terms;
  gpu::Barrier vectors_landed;
  gpu::Barrier early_landed;
  gpu::Barrier late_landed;
};

struct Upstream {
  TokenMap out;
  TokenMap errors;
};

// For one thread. `turn` counts the value heads of the block.
struct Loader {
  ARCWELD_DEVICE void load_vectors(int key_head) const {
    shared.vectors_landed.arrive_expecting(sizeof(shared.vectors));
    work.k.load(shared.vectors[kKeys], chunk, key_head, shared.vectors_landed);
    work.q.load(shared.vectors[kQueries], chunk, key_head, shared.vectors_landed);
  }

  ARCWELD_DEVICE void load_early(int turn) const {
    const int64_t record = first_record + turn;
    gpu::Barrier& landed = shared.early_landed;
    landed.arrive_expecting(sizeof(shared.early) + sizeof(Shared::Factors));
    load_record(shared.early.state, work.records.states[record], landed);
    work.v.load(shared.early.v, chunk, first_head + turn, landed);
    load_record(shared.early.solver, work.records.solutions[record].solver, landed);
    load_record(shared.factors[turn % 2].decays, work.records.transitions[record].decays, landed);
    load_record(shared.factors[turn % 2].derivatives, work.records.solutions[record].derivatives, landed);
  }

  ARCWELD_DEVICE void load_late(int turn) const {
    gpu::Barrier& landed = shared.late_landed;
    landed.arrive_expecting(sizeof(shared.late));
    upstream.out.load(shared.late.upstream[kQueries], chunk, first_head + turn, landed);
    upstream.errors.load(shared.late.upstream[kKeys], chunk, first_head + turn, landed);
    load_record(shared.late.grad_state, work.records.grad_states[first_record + turn], landed);
  }

  Shared& shared;
  const Work& work;
  const Upstream& upstream;
  Chunk chunk;
  int first_head;
  int64_t first_record;
};

ARCWELD_DEVICE void recompute_updates(Shared& shared, const Decays& decays, int slice) {
  SquareSums recalled;
  mma(recalled, shared.early.state.slices[slice], transposed(shared.vectors[kKeys]));
  const auto values = SquareRegisters::load_transposed(shared.early.v.panel(slice));
  const ByColumn of_key(decays.of_key);
  await(recalled);
  const auto errors = errors_of(values, recalled, of_key);
  SquareSums sums;
  mma(sums, errors, shared.early.solver[0]);
  mma_add(sums, errors, shared.early.solver[1]);
  await(sums);
  const auto updates = SplitMatrix<kChunk>::of([&](int r, int c) { return sums.at(r, c); });
  updates.high.store(shared.updates[slice][0]);
  updates.low.store(shared.updates[slice][1]);
  gpu::publish_shared_to_tma();
}

// This thread's part of <a, b>.
ARCWELD_DEVICE float partial_dot(const Wide& a, const Wide& b) {
  constexpr int kPieces = sizeof(Wide) / sizeof(uint4);
  const int thread = gpu::thread_index() % gpu::kWarpgroupSize;
  float sums[2] = {};
#pragma unroll
  for (int round = 0; round < kPieces / gpu::kWarpgroupSize; ++round) {
    const int index = round * gpu::kWarpgroupSize + thread;
    sums[round % 2] =
        add_dot(sums[round % 2], reinterpret_cast<const uint4*>(&a)[index], reinterpret_cast<const uint4*>(&b)[index]);
  }
  return sums[0] + sums[1];
}

using RowValues = std::array<float, WideSums::kOwnRows>;

// This thread's part of each row's dot product.
ARCWELD_DEVICE RowValues partial_dots(WideSums& sums, const WideRegisters& vectors) {
  RowValues dots{};
#pragma unroll
  for (int c = 0; c < WideSums::kOwnCols; ++c) {
#pragma unroll
    for (int r = 0; r < WideSums::kOwnRows; ++r) dots[r] = fmaf(sums.at(r, c), vectors.at(r, c), dots[r]);
  }
  return dots;
}

ARCWELD_DEVICE void store_row_sums(float* sums, const RowValues& parts) {
#pragma unroll
  for (int r = 0; r < WideSums::kOwnRows; ++r) {
    const float sum = row_sum(parts[r]);
    if (WideSums::first_col() == 0) sums[WideSums::row(r)] = sum;
  }
}

// One warpgroup. Its gradient is by the raw vectors, with their norms held fixed until `finish`.
class Side {
 public:
  ARCWELD_DEVICE Side(Shared& shared, int index, float scale)
      : shared_(shared), index_(index), factor_(index == kQueries ? scale : -1) {}

  // The part that passes through the entering state. Gives the terms of the gates that go with it.
  ARCWELD_DEVICE RowValues add_state_reads(const Decays& decays) {
    WideSums product;
    mma(product, upstream().panel(0), shared_.early.state.slices[0]);
    mma_add(product, upstream().panel(1), shared_.early.state.slices[1]);
    const ByRow reads(index_ == kQueries ? decays.of_query : decays.of_key);
    const float sign = index_ == kQueries ? 1 : -1;
    return add(product, {sign * reads[0], sign * reads[1]});
  }

  // The part of the keys' that passes through the leaving state.
  ARCWELD_DEVICE void add_state_writes(const Shared::Factors& factors) {
    WideSums product;
    mma(product, transposed(shared_.updates[0][0]), shared_.late.grad_state.slices[0]);
    mma_add(product, transposed(shared_.updates[1][0]), shared_.late.grad_state.slices[1]);
    const ByRow logs(factors.decays.log);
    const ByRow norms(factors.derivatives.inverse_norms[kKeys]);
    const auto to_end = [&](int r) { return Decays::between(factors.decays.log[kChunk - 1], logs[r]) * norms[r]; };
    store_row_sums(shared_.terms.leaving, add(product, {to_end(0), to_end(1)}));
  }

  // Adds P K, and leaves P and the gates' terms in shared memory.
  ARCWELD_DEVICE void add_pairs(const Shared::Factors& factors, RowValues ending) {
    SquareSums pairs;
    SquareSums overlaps;
    mma(pairs, upstream().panel(0), shared_.updates[0][0]);
    mma_add(pairs, upstream().panel(0), shared_.updates[0][1]);
    mma_add(pairs, upstream().panel(1), shared_.updates[1][0]);
    mma_add(pairs, upstream().panel(1), shared_.updates[1][1]);
    mma(overlaps, shared_.vectors[index_], transposed(shared_.vectors[kKeys]));
    const ByRow row_logs(factors.decays.log);
    const ByRow row_norms(factors.derivatives.inverse_norms[index_]);
    const ByColumn col_logs(factors.decays.log);
    const ByColumn col_norms(factors.derivatives.inverse_norms[kKeys]);
    await(pairs, overlaps);

    RowValues diagonal{};
    const int least_lag = index_ == kQueries ? 0 : 1;
    pairs.transform([&](float value, int r, int c) {
      diagonal[r] = lag(r, c) == 0 ? value : diagonal[r];
      const float weight = factor_ * row_norms[r] * Decays::between(row_logs[r], col_logs[c]) * col_norms[c];
      return if_lower(value * weight, r, c, least_lag);
    });
    const auto split = SplitMatrix<kChunk>::of([&](int r, int c) { return pairs.at(r, c); });
    split.high.store(shared_.pairs[index_]);
    gpu::publish_shared_to_tma();
    mma_add(gradient_, split.high, shared_.vectors[kKeys]);
    mma_add(gradient_, split.low, shared_.vectors[kKeys]);

#pragma unroll
    for (int c = 0; c < SquareSums::kOwnCols; ++c) {
      float starting = 0;
#pragma unroll
      for (int r = 0; r < SquareSums::kOwnRows; ++r) {
        const float term = if_lower(pairs.at(r, c) * overlaps.at(r, c), r, c, 1);
        ending[r] += term;
        starting += term;
      }
      constexpr int kLanes = SquareSums::kLanesPerRow;
      gpu::butterfly_inwards<gpu::kWarpSize / kLanes, kLanes>([&](gpu::Peer peer) { starting += peer(starting); });
      if (gpu::lane_index() < kLanes) shared_.terms.starting[gpu::warp_index()][SquareSums::col(c)] = starting;
    }
    await(gradient_);
    store_row_sums(shared_.terms.ending[index_], ending);
    if (index_ == kKeys) store_row_sums(shared_.terms.of_beta, diagonal);
  }

  // The keys' part as the earlier token of each pair.
  ARCWELD_DEVICE void add_transposed_pairs() {
    mma_add(gradient_, transposed(shared_.pairs[kQueries]), shared_.vectors[kQueries]);
    mma_add(gradient_, transposed(shared_.pairs[kKeys]), shared_.vectors[kKeys]);
    await(gradient_);
  }

  ARCWELD_DEVICE void finish(const Backward& pass, const Derivatives& derivatives, const Chunk& chunk, int key_head) {
    if (pass.l2norm) {
      const auto vectors = WideRegisters::load(shared_.vectors[index_]);
      const ByRow norms(derivatives.inverse_norms[index_]);
      const RowValues dots = partial_dots(gradient_, vectors);
      const RowValues along{row_sum(dots[0]) * norms[0] * norms[0], row_sum(dots[1]) * norms[1] * norms[1]};
      gradient_.transform([&](float value, int r, int c) { return fmaf(-along[r], vectors.at(r, c), value); });
    }
    WideRegisters::rounded(gradient_).store(upstream());
    __syncwarp();
    store_tokens(index_ == kQueries ? pass.grad_q : pass.grad_k, chunk, key_head, 0, upstream());
  }

 private:
  ARCWELD_DEVICE Wide& upstream() { return shared_.late.upstream[index_]; }

  // Awaits `product`, and adds its rows times their factors. Gives this thread's part of their dots with the vectors.
  ARCWELD_DEVICE RowValues add(WideSums& product, const RowValues& factors) {
    const auto vectors = WideRegisters::load(shared_.vectors[index_]);
    await(product);
    gradient_.transform([&](float value, int r, int c) { return fmaf(factors[r], product.at(r, c), value); });
    const RowValues dots = partial_dots(product, vectors);
    return {factors[0] * dots[0], factors[1] * dots[1]};
  }

  Shared& shared_;
  int index_;
  float factor_;
  WideSums gradient_{};
};

__global__ void __launch_bounds__(kThreads, 1)
    differentiate_chunks(const __grid_constant__ Backward pass, const __grid_constant__ Work work,
                         const __grid_constant__ Upstream upstream) {
  auto& shared = gpu::dynamic_shared<Shared>();
  const int warp = gpu::uniform_warp_index();
  const int side_index = warp / (kGradientWarps / kSides);
  const int chunk_index = gpu::block_index() / pass.key_heads;
  const int key_head = gpu::block_index() % pass.key_heads;
  if (gpu::thread_index() == 0) {
    shared.vectors_landed.init(1);
    shared.early_landed.init(1);
    shared.late_landed.init(1);
    gpu::publish_shared_to_tma();
  }
  __syncthreads();
  gpu::await_previous_kernel();
  const Chunk chunk = work.plan.chunks[chunk_index];
  if (chunk.is_empty()) return;

  const int first_head = key_head * pass.group_size;
  const Loader loader{shared, work, upstream, chunk, first_head, work.records.index(chunk_index, first_head)};
  // The queries' side has less to do, so its warps load and conclude.
  const auto as_loader = [&](const auto& load) {
    if (warp == 0 && gpu::elect_one()) load();
    __syncwarp();
  };
  as_loader([&] {
    loader.load_vectors(key_head);
    loader.load_early(0);
    loader.load_late(0);
  });

  Side side(shared, side_index, pass.scale);
  shared.vectors_landed.wait(0);
  for (int turn = 0; turn < pass.group_size; ++turn) {
    const bool has_next = turn + 1 < pass.group_size;
    const Shared::Factors& factors = shared.factors[turn % 2];
    shared.early_landed.wait(turn % 2);
    recompute_updates(shared, factors.decays, side_index);
    shared.late_landed.wait(turn % 2);
    const RowValues ending = side.add_state_reads(factors.decays);
    const float of_states =
        gpu::warp_sum(partial_dot(shared.early.state.slices[side_index], shared.late.grad_state.slices[side_index]));
    __syncthreads();

    if (has_next) as_loader([&] { loader.load_early(turn + 1); });
    if (gpu::lane_index() == 0) shared.terms.of_states[warp] = of_states;
    side.add_pairs(factors, ending);
    if (side_index == kKeys) side.add_state_writes(factors);
    __syncthreads();

    if (has_next) as_loader([&] { loader.load_late(turn + 1); });
    if (side_index == kKeys) side.add_transposed_pairs();
    if (warp == 1) {
      const float2 shares = shared.terms.conclude(pass, chunk, first_head + turn, factors.decays, factors.derivatives);
      if (gpu::lane_index() == 0) work.records.shares[loader.first_record + turn] = shares;
      __syncwarp();
    }
  }
  side.finish(pass, shared.factors[(pass.group_size - 1) % 2].derivatives, chunk, key_head);
}

// A warp owns a value head, and adds its chunks' shares in a fixed order.
__global__ void __launch_bounds__(gpu::kWarpSize)
    add_shares(const __grid_constant__ Backward pass, const Records records, const Coverage* coverage) {
  gpu::await_previous_kernel();
  const int head = gpu::block_index();
  const int chunks = coverage->chunks;
  std::array<float, 2> sums{};
#pragma unroll 8
  for (int chunk = gpu::lane_index(); chunk < chunks; chunk += gpu::kWarpSize) {
    const float2 shares = records.shares[records.index(chunk, head)];
    sums = {sums[0] + shares.x, sums[1] + shares.y};
  }
  sums = gpu::warp_sum(sums);
  const auto store = [&](const AnyStrided<1>& gradient, float sum) {
    if (gradient.data != nullptr) gpu::store_float(gradient.data, gradient.dtype, gradient.offset(head), sum);
  };
  if (gpu::lane_index() > 0) return;
  store(pass.grad_a_log, sums[0]);
  store(pass.grad_dt_bias, sums[1]);
}

}  // namespace

void differentiate(const gpu::Stream& stream, const Backward& pass, const Work& work, const TokenMap& grad_out) {
  const gpu::Grid grid{
      .blocks = int64_t{work.plan.most_chunks} * pass.key_heads, .threads = kThreads, .shared_bytes = sizeof(Shared)};
  const Upstream upstream{grad_out, {pass.grad_v, pass.value_heads, pass.sequences.tokens}};
  stream.launch(differentiate_chunks, grid, pass, work, upstream);
  if (pass.grad_a_log.data == nullptr && pass.grad_dt_bias.data == nullptr) return;
  stream.launch(add_shares, {.blocks = pass.value_heads, .threads = gpu::kWarpSize}, pass, work.records,
                work.plan.coverage);
}

}  // namespace arcweld::chunked
