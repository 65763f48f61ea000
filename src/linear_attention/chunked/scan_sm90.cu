// The scans along each sequence: of the state, and of its gradient in reverse.
//
// A cluster owns one sequence of one value head, and each of its two blocks a slice of the values. The block's
// warpgroup holds those rows of the transposed state in its accumulators, from where they are the next product's left
// operand. One more warp loads the chunks into a ring, and multicasts what both slices need.
#include "gemm/sm90/ring.cuh"
#include "linear_attention/chunked/launches.cuh"

namespace arcweld::chunked {
namespace {

constexpr int kStages = 3;
constexpr int kConsumerWarps = gpu::kWarpsPerWarpgroup;
constexpr int kThreads = gpu::kWarpgroupSize + gpu::kWarpSize;
constexpr int kConsumersBarrier = 1;

using Ring = gemm::sm90::Ring<kStages, kSlices>;
// The decays are read by ordinary loads, so every thread releases them for itself, in its own block.
struct DecaysRing : gemm::sm90::Ring<kStages, 1> {
  ARCWELD_DEVICE void release(int stage) { empty_[stage].arrive(); }
};

struct Stage {
  Wide k;
  Wide writers;
  Square values;  // This block's slice of v, or of the output's gradient.
  Wide q;
  Square attention;
};

struct Shared {
  Stage stages[kStages];
  Wide state_staging;
  Square token_staging[2];  // By turns, so that one barrier for each chunk is enough.
  Decays decays[kStages];
  Ring ring;
  DecaysRing decays_ring;
};

enum class Job : std::uint8_t { kOutputs, kStates, kGradients };

struct Scan {
  TokenMap values;
  States<const float> first;
  States<float> last;
  float last_if_bad = 0;
  ByToken results;
};

// A block's part of a scan.
struct Track {
  int sequence;
  int head;
  int slice;
  Span span;
};

template <Job kJob>
ARCWELD_DEVICE int chunk_at(const Span& span, int step) {
  return kJob == Job::kGradients ? span.chunk_count() - 1 - step : step;
}

// Loads this block's half of a matrix into both blocks.
template <int kCols>
ARCWELD_DEVICE void multicast_half(SharedMatrix<kCols>& shared, const SharedMatrix<kCols>& image, int slice,
                                   gpu::Barrier& landed) {
  constexpr size_t kBytes = sizeof(image) / kSlices;
  gpu::ptx::cp_async_bulk(gpu::ptx::space_cluster, gpu::ptx::space_global,
                          reinterpret_cast<std::byte*>(&shared) + slice * kBytes,
                          reinterpret_cast<const std::byte*>(&image) + slice * kBytes, uint32_t{kBytes}, landed.state(),
                          std::uint16_t{(1U << kSlices) - 1});
}

template <Job kJob>
ARCWELD_DEVICE void produce(Shared& shared, const Work& work, const Scan& scan, const Track& track, int key_head) {
  constexpr bool kHasQueries = kJob != Job::kStates;
  constexpr int kBytes = kHasQueries ? sizeof(Stage) : offsetof(Stage, q);
  const int slice = track.slice;
  auto cursor = Ring::Cursor::of_producer();
  for (int step = 0; step < track.span.chunk_count(); ++step, cursor.advance()) {
    const int index = chunk_at<kJob>(track.span, step);
    const Chunk chunk = track.span.chunk(index);
    const Transition& transition =
        work.records.transitions[work.records.index(track.span.first_chunk + index, track.head)];
    Stage& stage = shared.stages[cursor.stage];
    gpu::Barrier& landed = shared.ring.acquire(cursor, kBytes);
    gpu::tma_multicast<kSlices>(&stage.k.panel(slice), work.k.box(chunk, key_head, slice), landed);
    multicast_half(stage.writers, transition.writers, slice, landed);
    gpu::tma_load(&stage.values, scan.values.box(chunk, track.head, slice), landed);
    load_record(shared.decays[cursor.stage], transition.decays, shared.decays_ring.acquire(cursor, sizeof(Decays)));
    if constexpr (kHasQueries) {
      gpu::tma_multicast<kSlices>(&stage.q.panel(slice), work.q.box(chunk, key_head, slice), landed);
      multicast_half(stage.attention, transition.attention, slice, landed);
    }
  }
  shared.ring.drain(cursor);
}

// If a wait came between this and the next product into `state`, with a product still running, ptxas would add its own.
ARCWELD_DEVICE void decay(WideSums& state, const Decays& decays) {
  const float whole = decays.whole();
  state.transform([&](float value, int /*r*/, int /*c*/) { return whole * value; });
}

// Gives the transposed outputs.
ARCWELD_DEVICE SquareRegisters step_with_outputs(WideSums& state, Stage& stage, const Decays& decays) {
  const auto values = SquareRegisters::load_transposed(stage.values);
  const ByColumn of_key(decays.of_key);
  const auto entering = WideRegisters::rounded(state);
  decay(state, decays);
  SquareSums recalled;
  SquareSums out;
  mma(recalled, entering, transposed(stage.k));
  mma(out, entering, transposed(stage.q));
  await<1>(recalled);
  const auto errors = errors_of(values, recalled, of_key);
  mma_add(state, errors, stage.writers);
  const ByColumn of_query(decays.of_query);
  await<1>(out);
  out.transform([&](float value, int /*r*/, int c) { return of_query[c] * value; });
  mma_add(out, errors, stage.attention);
  await(state, out);
  return SquareRegisters::rounded(out);
}

ARCWELD_DEVICE void step_keeping_state(WideSums& state, Stage& stage, const Decays& decays, Wide& image,
                                       Wide& staging) {
  const auto values = SquareRegisters::load_transposed(stage.values);
  const ByColumn of_key(decays.of_key);
  const auto entering = WideRegisters::rounded(state);
  decay(state, decays);
  SquareSums recalled;
  mma(recalled, entering, transposed(stage.k));
  await(recalled);
  mma_add(state, errors_of(values, recalled, of_key), stage.writers);
  entering.save(image, staging);
  await(state);
}

// dR = Y dS' + M^T dO, and dS = e[63] dS' + (e Q)^T dO - (e K)^T dR. Gives dR^T, which is also v's gradient.
ARCWELD_DEVICE SquareRegisters step_back(WideSums& grad_state, Stage& stage, const Decays& decays, Wide& image,
                                         Wide& staging) {
  const auto leaving = WideRegisters::rounded(grad_state);
  const auto grad_out = SquareRegisters::load_transposed(stage.values);
  SquareSums grad_errors;
  mma(grad_errors, leaving, transposed(stage.writers));
  mma_add(grad_errors, grad_out, transposed(stage.attention));
  decay(grad_state, decays);
  const ByColumn of_query(decays.of_query);
  mma_add(grad_state, SquareRegisters::of([&](int r, int c) { return of_query[c] * grad_out.at(r, c); }), stage.q);
  const ByColumn of_key(decays.of_key);
  await<1>(grad_errors);
  mma_add(grad_state, SquareRegisters::of([&](int r, int c) { return -of_key[c] * grad_errors.at(r, c); }), stage.k);
  leaving.save(image, staging);
  const auto result = SquareRegisters::rounded(grad_errors);
  await(grad_state);
  return result;
}

// Calls `visit(sum, element)` for this thread's part of a sequence's state.
template <class T, class Visit>
ARCWELD_DEVICE void with_elements(WideSums& state, const States<T>& states, const Track& track, const Visit& visit) {
  if (states.data == nullptr) return;
#pragma unroll
  for (int r = 0; r < WideSums::kOwnRows; ++r) {
    T* row = states.at(track.sequence, track.head, track.slice * kSliceSize + WideSums::row(r), WideSums::first_col());
#pragma unroll
    for (int c = 0; c < WideSums::kOwnCols; ++c) {
      visit(state.at(r, c), row[WideSums::col_step(c) * states.column_stride()]);
    }
  }
}

// The fence orders these loads before the next copy. In `ring` a few lanes arrive for their whole warp.
ARCWELD_DEVICE void release(Shared& shared, int stage) {
  gpu::publish_shared_to_tma();
  __syncwarp();
  shared.decays_ring.release(stage);
  shared.ring.release(stage);
}

template <Job kJob>
ARCWELD_DEVICE void consume(Shared& shared, const Work& work, const Scan& scan, const Track& track) {
  WideSums state{};
  with_elements(state, scan.first, track, [](float& sum, float element) { sum = element; });
  Ring::Cursor cursor;
  for (int step = 0; step < track.span.chunk_count(); ++step, cursor.advance()) {
    const int index = chunk_at<kJob>(track.span, step);
    const int64_t record = work.records.index(track.span.first_chunk + index, track.head);
    Stage& stage = shared.stages[cursor.stage];
    const Decays& decays = shared.decays[cursor.stage];
    shared.ring.await_full(cursor);
    shared.decays_ring.await_full(cursor);
    if constexpr (kJob == Job::kStates) {
      step_keeping_state(state, stage, decays, work.records.states[record].slices[track.slice], shared.state_staging);
      release(shared, cursor.stage);
    } else {
      const SquareRegisters results =
          kJob == Job::kOutputs ? step_with_outputs(state, stage, decays)
                                : step_back(state, stage, decays, work.records.grad_states[record].slices[track.slice],
                                            shared.state_staging);
      release(shared, cursor.stage);
      Square& staging = shared.token_staging[step % 2];
      results.store_transposed(staging);
      gpu::named_sync<gpu::kWarpgroupSize>(kConsumersBarrier);
      store_tokens(scan.results, track.span.chunk(index), track.head, track.slice * kSliceSize, staging);
    }
  }
  if constexpr (kJob != Job::kStates) {
    const bool is_bad = work.plan.coverage->are_bounds_bad;
    with_elements(state, scan.last, track,
                  [&](float sum, float& element) { element = is_bad ? scan.last_if_bad : sum; });
  }
}

// `cluster` counts those of this job.
template <Job kJob>
ARCWELD_DEVICE void run_block(const Work& work, const Scan& scan, int cluster, int group_size) {
  auto& shared = gpu::dynamic_shared<Shared>();
  if (gpu::thread_index() == 0) {
    shared.ring.init_barriers(kConsumerWarps);
    shared.decays_ring.init_barriers(gpu::kWarpgroupSize);
  }
  gpu::publish_barriers_to_cluster();
  gpu::await_previous_kernel();
  const int sequence = cluster / work.records.value_heads;
  const Track track{sequence, cluster % work.records.value_heads, gpu::rank_in_cluster(), work.plan.spans[sequence]};
  if (gpu::uniform_warp_index() < kConsumerWarps) {
    consume<kJob>(shared, work, scan, track);
  } else if (gpu::elect_one()) {
    produce<kJob>(shared, work, scan, track, track.head / group_size);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    scan_forward(const __grid_constant__ Work work, const __grid_constant__ Scan scan, int group_size) {
  run_block<Job::kOutputs>(work, scan, gpu::block_index() / kSlices, group_size);
}

// Neither scan needs the other, so they run side by side. Each takes a sequence's heads in a row, which share q and k.
__global__ void __launch_bounds__(kThreads, 1)
    scan_both_ways(const __grid_constant__ Work work, const __grid_constant__ Scan states,
                   const __grid_constant__ Scan gradients, int group_size) {
  const int heads = work.records.value_heads;
  const int row = gpu::block_index() / kSlices / heads;
  const int cluster = row / 2 * heads + gpu::block_index() / kSlices % heads;
  if (row % 2 == 0) {
    run_block<Job::kGradients>(work, gradients, cluster, group_size);
  } else {
    run_block<Job::kStates>(work, states, cluster, group_size);
  }
}

gpu::Grid grid_of(const Problem& problem, int scans) {
  return {.blocks = int64_t{problem.sequences.count} * problem.value_heads * kSlices * scans,
          .threads = kThreads,
          .shared_bytes = sizeof(Shared),
          .cluster = kSlices};
}

}  // namespace

void scan(const gpu::Stream& stream, const Forward& pass, const Work& work) {
  const Scan outputs{
      .values = work.v, .first = pass.initial_state, .last = pass.state, .last_if_bad = kNaN, .results = pass.out};
  stream.launch(scan_forward, grid_of(pass, 1), work, outputs, pass.group_size);
}

void scan(const gpu::Stream& stream, const Backward& pass, const Work& work, const TokenMap& grad_out) {
  const Scan states{.values = work.v, .first = pass.initial_state};
  const Scan gradients{
      .values = grad_out, .first = pass.grad_state, .last = pass.grad_initial_state, .results = pass.grad_v};
  stream.launch(scan_both_ways, grid_of(pass, 2), work, states, gradients, pass.group_size);
}

}  // namespace arcweld::chunked
