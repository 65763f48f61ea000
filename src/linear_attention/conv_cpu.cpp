// The convolution on the CPU. The cut into runs is fixed, so the bits don't depend on the number of threads.
#include <array>

#include "core/cpu.h"
#include "linear_attention/conv_walk.h"

namespace arcweld::conv {
namespace {

constexpr int kLanes = 256;
constexpr int kRunLength = 128;

// The `Io` of conv_walk.h.
template <class Pass>
class Channels {
 public:
  using Pack = std::array<float, kLanes>;
  static constexpr int kBurst = 1;

  Channels(const Pass& pass, int first) : pass_(pass), first_(first), count_(std::min(kLanes, pass.channels - first)) {}

  template <class Visit>
  ARCWELD_INLINE void for_each_lane(const Visit& visit) const {
#pragma omp simd
    for (int i = 0; i < count_; ++i) visit(i);
  }

  [[nodiscard]] int first_tap() const { return pass_.first_tap; }

  [[nodiscard]] Pack load(const Rows& rows, int64_t row) const {
    Pack pack{};
    if (rows.data != nullptr) read(rows, row, pack);
    return pack;
  }

  void store(const Pack& pack, const Output& output, int64_t row) const {
    cpu::store_floats(pack.data(), count_, output.data, output.dtype, row * pass_.channels + first_);
  }

  void take(int row, Pack& x) const { read(pass_.x, row, x); }

  void take(int row, Pack& x, Pack& dy) const {
    read(pass_.x, row, x);
    read(pass_.grad_out, row, dy);
  }

  void put(const Pack& pack, const Output& output, int row) const { store(pack, output, row); }

  [[nodiscard]] Filter<Pack> filter() const {
    Filter<Pack> filter{.taps = {}, .bias = load(pass_.bias, 0)};
    for (int tap = pass_.first_tap; tap < kTaps; ++tap) read(pass_.weight, tap - pass_.first_tap, filter.taps[tap]);
    return filter;
  }

 private:
  void read(const Rows& rows, int64_t row, Pack& pack) const {
    cpu::convert(cpu::plane_of(rows, row).from(0, first_), cpu::floats(pack.data()), 1, count_);
  }

  const Pass& pass_;
  int first_;
  int count_;
};

using Share = Filter<Channels<Backward>::Pack>;

ARCWELD_VECTORIZED void convolve(const Forward& pass, int first_channel, const Run& run) {
  Channels channels(pass, first_channel);
  const auto filter = channels.filter();
  ForwardWorker worker(pass, filter, channels, run);
  walk(worker, pass.sequences, run, stream_of<decltype(worker)>(pass.sequences, run));
}

ARCWELD_VECTORIZED void differentiate(const Backward& pass, int first_channel, const Run& run, Share* share) {
  Channels channels(pass, first_channel);
  const auto filter = channels.filter();
  BackwardWorker worker(pass, filter, channels, run);
  walk(worker, pass.sequences, run, stream_of<decltype(worker)>(pass.sequences, run));
  if (share != nullptr) *share = worker.share();
}

// Runs `task(index, first_channel, run)`. Those of one run have consecutive indices.
template <class Task>
void for_each_worker(const Problem& problem, const Context& context, const Task& task) {
  const int64_t blocks = ceil_div(problem.channels, kLanes);
  const int rows = problem.sequences.rows;
  cpu::parallel_for(blocks * count_runs(rows, kRunLength), cpu::thread_count(context), [&](int64_t index, int) {
    task(index, static_cast<int>(index % blocks) * kLanes, Run::of(static_cast<int>(index / blocks), kRunLength, rows));
  });
}

// Of one block of channels, whose shares are `step` apart.
void add_shares(const Backward& pass, int first_channel, const Share* shares, int runs, int64_t step) {
  const int64_t count = std::min(kLanes, pass.channels - first_channel);
  const auto store_total = [&](const auto& part_of, const Output& output, int64_t first, int64_t stride) {
    if (output.data == nullptr) return;
    std::array<double, kLanes> totals{};
    for (int run = 0; run < runs; ++run) {
      const auto& terms = part_of(shares[run * step]);
      for (int64_t i = 0; i < count; ++i) totals[i] += terms[i];
    }
    std::array<float, kLanes> rounded{};
    std::ranges::transform(totals, rounded.begin(), [](double total) { return static_cast<float>(total); });
    const cpu::Plane column = cpu::Plane(output.data, output.dtype, {1, stride}).from(first);
    cpu::convert(cpu::floats(rounded.data()), column, 1, count);
  };
  for (int tap = pass.first_tap; tap < kTaps; ++tap) {
    const int64_t first = int64_t{first_channel} * pass.width() + (tap - pass.first_tap);
    store_total([tap](const Share& share) -> auto& { return share.taps[tap]; }, pass.grad_weight, first, pass.width());
  }
  store_total([](const Share& share) -> auto& { return share.bias; }, pass.grad_bias, first_channel, 1);
}

}  // namespace

void run_cpu(const Forward& pass, Arena& arena, const Context& context) {
  if (arena.is_measuring()) return;
  for_each_worker(pass, context,
                  [&](int64_t /*index*/, int first_channel, const Run& run) { convolve(pass, first_channel, run); });
}

void run_cpu(const Backward& pass, Arena& arena, const Context& context) {
  const int64_t blocks = ceil_div(pass.channels, kLanes);
  const int runs = count_runs(pass.sequences.rows, kRunLength);
  const bool has_shares = pass.grad_weight.data != nullptr || pass.grad_bias.data != nullptr;
  auto* shares = arena.take<Share>(has_shares ? blocks * runs : 0);
  if (arena.is_measuring()) return;

  for_each_worker(pass, context, [&](int64_t index, int first_channel, const Run& run) {
    differentiate(pass, first_channel, run, has_shares ? shares + index : nullptr);
  });
  cpu::parallel_for(has_shares ? blocks : 0, cpu::thread_count(context), [&](int64_t block, int /*thread*/) {
    add_shares(pass, static_cast<int>(block) * kLanes, shares + block, runs, blocks);
  });
}

}  // namespace arcweld::conv
