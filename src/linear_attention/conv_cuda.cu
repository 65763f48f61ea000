// The convolution on a GPU. Each thread is a worker of conv_walk.h, and shares nothing with the others.
#include "core/long_sum.h"
#include "cuda/runtime.cuh"
#include "layer/norm_shares.cuh"
#include "linear_attention/bounds.cuh"
#include "linear_attention/conv_channels.cuh"

namespace arcweld::conv {
namespace {

// On a multiprocessor, by their registers.
template <class Pass>
constexpr int kResidentBlocks = std::is_same_v<Pass, Forward> ? 4 : 2;

// Neighbouring threads have neighbouring packs of one run.
struct Schedule {
  int packs;
  int runs;
  int run_length;
  int first_wave;              // Its blocks.
  const bool* are_bounds_bad;  // Null without bounds.
};

// Each run's share of the parameters' gradients, as `norm::add_shares` reads them. Either may be null.
struct Shares {
  float* weight;
  float* bias;
};

struct Place {
  ARCWELD_DEVICE Place(const Problem& problem, const Schedule& schedule) {
    const int64_t thread = int64_t{gpu::block_index()} * kThreads + gpu::thread_index();
    index = static_cast<int>(thread / schedule.packs);
    first_channel = static_cast<int>(thread - int64_t{index} * schedule.packs) * kPackSize;
    run = Run::of(min(index, schedule.runs - 1), schedule.run_length, problem.sequences.rows);
  }

  int index;  // Of its run, or past the last.
  int first_channel;
  Run run{};
};

constexpr int kCheckingThreads = 256;

__global__ void __launch_bounds__(kCheckingThreads) check_bounds(Sequences sequences, bool* are_bad) {
  gpu::await_previous_kernel();
  const auto bound = [&](int index) { return sequences.bounds[index]; };
  const bool is_bad = gpu::are_bad_bounds(bound, sequences.count, sequences.rows);
  if (gpu::thread_index() == 0) *are_bad = is_bad;
}

// In place of a walk that has bad bounds. The runs take the states' rows in turn.
template <class Io>
ARCWELD_DEVICE void fill(const Io& io, const Problem& problem, const Schedule& schedule, const Place& place,
                         const Output& tokens, const Output& states, float value) {
  Pack pack;
  io.for_each_lane([&](int i) { pack[i] = value; });
#pragma unroll 1
  for (int row = place.run.first; tokens.data != nullptr && row < place.run.end; ++row) io.put(pack, tokens, row);
  if (states.data == nullptr) return;
  const int64_t state_rows = problem.state_row(problem.sequences.count, problem.first_tap);
#pragma unroll 1
  for (int64_t row = place.index; row < state_rows; row += schedule.runs) io.store(pack, states, row);
}

template <class Layout>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Forward>)
    convolve_runs(const __grid_constant__ Forward pass, const __grid_constant__ Schedule schedule) {
  using Io = Channels<Forward, Layout>;
  const Place place(pass, schedule);
  Io io(pass, place.first_channel);
  if (gpu::block_index() < schedule.first_wave) io.prefetch(place.run);
  gpu::await_previous_kernel();
  if (place.index >= schedule.runs) return;
  if (schedule.are_bounds_bad != nullptr && *schedule.are_bounds_bad) {
    return fill(io, pass, schedule, place, pass.out, pass.state, kNaN);
  }
  const Stream stream = stream_of<ForwardWorker<Io>>(pass.sequences, place.run);
  io.start(stream);
  const Filter<Pack> filter = io.filter();
  ForwardWorker<Io> worker(pass, filter, io, place.run);
  walk(worker, pass.sequences, place.run, stream);
}

// A row of shares is padded to whole packs. Channels past the last one have sums of 0, which fill that.
ARCWELD_DEVICE void store_share(const Filter<Pack>& share, const Problem& problem, const Place& place, Shares shares) {
  if (shares.bias != nullptr) {
    float* first = shares.bias + int64_t{place.index} * round_up(problem.channels, kPackSize) + place.first_channel;
    norm::write_pack(share.bias, reinterpret_cast<uint4*>(first), 1, DType::kFloat32);
  }
  if (shares.weight == nullptr) return;
  const int width = problem.width();
  const int padded = round_up(problem.channels * width, kPackSize);
  float* row = shares.weight + int64_t{place.index} * padded;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const int first = (place.first_channel + i) * width;
    if (width == kTaps) {
      const float4 taps{share.taps[0][i], share.taps[1][i], share.taps[2][i], share.taps[3][i]};
      if (first < padded) *reinterpret_cast<float4*>(row + first) = taps;
      continue;
    }
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      const int column = first + tap - problem.first_tap;
      if (column >= first && column < padded) row[column] = share.taps[tap][i];
    }
  }
}

template <class Layout>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Backward>)
    differentiate_runs(const __grid_constant__ Backward pass, const __grid_constant__ Schedule schedule,
                       Shares shares) {
  using Io = Channels<Backward, Layout>;
  const Place place(pass, schedule);
  Io io(pass, place.first_channel);
  if (gpu::block_index() < schedule.first_wave) io.prefetch(place.run);
  gpu::await_previous_kernel();
  if (place.index >= schedule.runs) return;
  Filter<Pack> filter;
  BackwardWorker<Io> worker(pass, filter, io, place.run);
  if (schedule.are_bounds_bad != nullptr && *schedule.are_bounds_bad) {
    fill(io, pass, schedule, place, pass.grad_x, pass.grad_initial_state, 0);
  } else {
    const Stream stream = stream_of<BackwardWorker<Io>>(pass.sequences, place.run);
    io.start(stream);
    filter = io.filter();
    walk(worker, pass.sequences, place.run, stream);
  }
  store_share(worker.share(), pass, place, shares);
}

// Forward's runs are short, so that multiprocessors finish together and a run finds the rows before it in L2. Each of
// backward's leaves a share, so they are as long as its sums allow.
template <class Pass>
constexpr int kLongestRun = std::is_same_v<Pass, Forward> ? 24 : kLongestChain;

// Whole waves of blocks. The cut depends on the sizes and the device alone, and so does the order of the parameters'
// sums.
template <class Pass>
Schedule schedule_of(const Pass& pass, const Site& site) {
  // A run that starts a sequence at every row, as in decoding, waits for each one's state.
  const int shortest = std::clamp(pass.sequences.rows / std::max(pass.sequences.count, 1), 1, 16);
  const int packs = ceil_div(pass.channels, kPackSize);
  const int64_t rows = std::max(pass.sequences.rows, 1);
  const int blocks = gpu::multiprocessor_count(site.device) * kResidentBlocks<Pass>;
  const int64_t wave = int64_t{blocks} * kThreads;
  const int64_t waves = ceil_div(ceil_div(rows, kLongestRun<Pass>) * packs, wave);
  int length = std::max(static_cast<int>(ceil_div(rows, waves * wave / packs)), shortest);
  if (length > kBurstRows) length = round_up(length, kBurstRows);
  return {.packs = packs,
          .runs = count_runs(pass.sequences.rows, length),
          .run_length = length,
          .first_wave = blocks,
          .are_bounds_bad = nullptr};
}

template <class Pass, class Kernel, class... Rest>
void launch(const gpu::Stream& stream, Kernel kernel, const Pass& pass, Schedule schedule, bool* are_bounds_bad,
            const Rest&... rest) {
  if (pass.sequences.bounds.is_given()) {
    stream.launch(check_bounds, {.blocks = 1, .threads = kCheckingThreads}, pass.sequences, are_bounds_bad);
    schedule.are_bounds_bad = are_bounds_bad;
  }
  const gpu::Grid grid{.blocks = ceil_div(int64_t{schedule.runs} * schedule.packs, kThreads),
                       .threads = kThreads,
                       .shared_bytes = kDepth * pieces_of(pass) * kThreads * 16,
                       .most_shared_bytes = kDepth * 2 * norm::pieces_of(DType::kFloat32) * kThreads * 16};
  stream.launch(kernel, grid, pass, schedule, rest...);
}

}  // namespace

void run_cuda(const Forward& pass, Arena& arena, const Site& site) {
  auto* are_bounds_bad = arena.take<bool>(1);
  if (arena.is_measuring()) return;

  auto* kernel = is_usual(pass, pass.out, pass.x) ? convolve_runs<Usual> : convolve_runs<General>;
  launch(gpu::Stream(site), kernel, pass, schedule_of(pass, site), are_bounds_bad);
}

void run_cuda(const Backward& pass, Arena& arena, const Site& site) {
  const Schedule schedule = schedule_of(pass, site);
  const int weights = pass.channels * pass.width();
  const auto take_shares = [&](const Output& gradient, int size) {
    return gradient.data == nullptr ? nullptr : arena.take<float>(int64_t{schedule.runs} * round_up(size, kPackSize));
  };
  const Shares shares{take_shares(pass.grad_weight, weights), take_shares(pass.grad_bias, pass.channels)};
  auto* are_bounds_bad = arena.take<bool>(1);
  if (arena.is_measuring()) return;

  auto* kernel =
      is_usual(pass, pass.grad_x, pass.x, pass.grad_out) ? differentiate_runs<Usual> : differentiate_runs<General>;
  const gpu::Stream stream(site);
  launch(stream, kernel, pass, schedule, are_bounds_bad, shares);

  const auto add_up = [&](float* values, const Output& gradient, int size) {
    const int blocks = values == nullptr ? 0 : ceil_div(size, norm::kShareColumns);
    stream.launch(norm::add_shares, {.blocks = blocks, .threads = norm::kShareThreads}, norm::Shares{values, gradient},
                  norm::Shares{}, blocks, schedule.runs, size);
  };
  add_up(shares.weight, pass.grad_weight, weights);
  add_up(shares.bias, pass.grad_bias, pass.channels);
}

}  // namespace arcweld::conv
