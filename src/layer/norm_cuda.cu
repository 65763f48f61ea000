// The norms on a GPU: how a row is cut, and the launches. Hopper adds clusters and dependent launch.
#include <algorithm>
#include <concepts>

#include "core/long_sum.h"
#include "cuda/runtime.cuh"
#include "layer/norm_backward.cuh"
#include "layer/norm_forward.cuh"
#include "layer/norm_shares.cuh"

namespace arcweld::norm {
namespace {

// Both fit in a block on every GPU from sm_80 on.
constexpr int kMostForwardBytes = 64 << 10;
constexpr int kMostBackwardBytes = 96 << 10;

constexpr int kBusyThreads = 1024;             // On each multiprocessor, for forward to keep memory busy.
constexpr int kHopperSharedBytes = 216 << 10;  // Of a multiprocessor, less what its blocks need besides their slots.

int members_for(int packs, int packs_each) {
  const int members = std::clamp(ceil_div(packs, packs_each), 1, kMaxThreads);
  if (members > gpu::kWarpSize) return round_up(members, gpu::kWarpSize);
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(members)));
}

// A cut depends on the width, the dtypes and the back end alone. That makes a row's results the same in any batch.
template <class Pass>
Cut cut_of(const Pass& pass, const Site& site) {
  constexpr int kBlockThreads = 256;
  constexpr int kBestSlicePacks = 1024;
  const int pieces = pieces_of(pass.x.dtype) + pieces_of(side_input(pass));
  const int most_packs = kMostForwardBytes / (16 * pieces * kMaxThreads) * kMaxThreads;
  const int row_packs = padded_width(pass) / kPackSize;
  const int best_slices = site.is_hopper() ? std::min(ceil_div(row_packs, kBestSlicePacks), kMaxCluster) : 1;
  const int slices = std::max(ceil_div(row_packs, most_packs), best_slices);
  const int packs = ceil_div(row_packs, slices);
  // Few bytes in flight suit the memory best, but a thread needs more of them to pay for an exchange between blocks.
  const int members = members_for(packs, slices > 1 && side_input(pass).data == nullptr ? 4 : 2);
  const int teams = slices > 1 ? 1 : std::max(kBlockThreads / members, 1);
  return {Divisor(slices), Divisor(members), ceil_div(packs, members), teams};
}

// Full blocks, one for each multiprocessor, leave the fewest shares to add up.
Cut cut_of(const Backward& pass) {
  const int row_packs = padded_width(pass) / kPackSize;
  const int slices = ceil_div(row_packs, kBackwardPacks * kMaxThreads);
  const int members = members_for(ceil_div(row_packs, slices), kBackwardPacks);
  return {Divisor(slices), Divisor(members), kBackwardPacks, slices > 1 ? 1 : kMaxThreads / members};
}

// How the slices of a row meet: as a cluster, or else through the workspace in several launches, with the same bits.
class Slices {
 public:
  Slices(const Problem& problem, const Cut& cut, const Site& site, Arena& arena)
      : relay_launches_(1 + (problem.is_centered ? 2 : 1)) {
    const int slices = cut.slices.value();
    if (slices == 1) return;
    if (site.is_hopper() && slices <= kMaxCluster) cluster_ = slices;
    if (cluster_ == 0 || cluster_ > gpu::kSureCluster) {
      terms_ = arena.take<Sums>(problem.x.count * Relay::kMaxExchanges * slices);
    }
  }

  [[nodiscard]] int cluster() const { return cluster_; }

  // Launches `kernel(pass, cut, relay, rest...)`.
  template <class Kernel, class Pass, class... Rest>
  void launch(const gpu::Stream& stream, Kernel kernel, gpu::Grid grid, const Pass& pass, const Cut& cut,
              const Rest&... rest) const {
    grid.cluster = cluster_;
    const bool needs_relay = cut.slices.value() > 1 && cluster_ == 0;
    if (!needs_relay && stream.try_launch(kernel, grid, pass, cut, Relay{}, rest...)) return;
    grid.cluster = 0;
    for (int i = 0; i < relay_launches_; ++i) {
      stream.launch(kernel, grid, pass, cut, Relay{.terms = terms_, .launch = i}, rest...);
    }
  }

 private:
  Sums* terms_ = nullptr;
  int cluster_ = 0;
  int relay_launches_;
};

// fp32 has no `Plain` kernels: with twice the bytes for each instruction, it keeps up with the memory without them.
// Nor has fp16 with a gate, which is too rare to pay for their time in the build.
template <bool kCentered, std::derived_from<Forward> Pass>
auto kernel_for(const Pass& pass) {
  using enum DType;
  const auto fits = [&](DType dtype, DType parameter_dtype) {
    return are_plain(dtype, pass.x, side_input(pass), pass.out, pass.summed) &&
           are_plain(parameter_dtype, pass.weight, pass.bias);
  };
  if (fits(kBFloat16, kBFloat16)) return normalize_rows<kCentered, Plain<kBFloat16>, Pass>;
  if (fits(kBFloat16, kFloat32)) return normalize_rows<kCentered, Plain<kBFloat16, kFloat32>, Pass>;
  if constexpr (!kIsGated<Pass>) {
    if (fits(kFloat16, kFloat16)) return normalize_rows<kCentered, Plain<kFloat16>, Pass>;
    if (fits(kFloat16, kFloat32)) return normalize_rows<kCentered, Plain<kFloat16, kFloat32>, Pass>;
  }
  return normalize_rows<kCentered, General, Pass>;
}

template <bool kCentered, std::derived_from<Backward> Pass>
auto kernel_for(const Pass& pass) {
  using enum DType;
  const auto fits = [&](DType dtype) {
    return are_plain(dtype, pass.x, pass.grad_out, side_input(pass), pass.grad_x, side_output(pass));
  };
  if (fits(kBFloat16)) return differentiate_rows<kCentered, Plain<kBFloat16>, Pass>;
  if constexpr (!kIsGated<Pass>) {
    if (fits(kFloat16)) return differentiate_rows<kCentered, Plain<kFloat16>, Pass>;
  }
  return differentiate_rows<kCentered, General, Pass>;
}

template <class Pass>
auto choose_kernel(const Pass& pass) {
  if constexpr (!kIsGated<Pass>) {
    if (pass.is_centered) return kernel_for<true>(pass);
  }
  return kernel_for<false>(pass);
}

// A cluster must lie within one GPC, so some multiprocessors may be left over. This sets the order of the parameters'
// sums. So one kernel stands for all, whatever the tensors' layout, and the whole GPU for any share of it.
int resident_clusters(const Cut& cut, Device device) {
  const gpu::Grid grid{.blocks = cut.slices.value(), .threads = kMaxThreads, .cluster = cut.slices.value()};
  const auto* kernel = reinterpret_cast<const void*>(differentiate_rows<true, General, Backward>);
  return std::max(gpu::resident_clusters_of_device(kernel, grid, device), 1);
}

template <class Pass>
Schedule schedule_of(const Pass& pass, const Cut& cut, int most_groups) {
  constexpr int kMostBytesInFlight = 64 << 10;  // More only slows the memory down.
  const int64_t batches = ceil_div(pass.x.count, cut.teams);
  // The fewest groups that need no more rounds.
  const int64_t rounds = std::max<int64_t>(ceil_div(batches, most_groups), 1);
  return {.batches = batches,
          .groups = static_cast<int>(ceil_div(batches, rounds)),
          .stages = 2 * stage_bytes(pass, cut) <= kMostBytesInFlight ? 2 : 1};
}

template <class Pass>
void run_forward(const Pass& pass, Arena& arena, const Site& site) {
  const Cut cut = cut_of(pass, site);
  const Slices slices(pass, cut, site, arena);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  const int64_t blocks = ceil_div(pass.x.count, cut.teams) * cut.slices.value();
  const int wave = gpu::multiprocessor_count(site.device) * kBusyThreads / cut.threads;
  // A short grid of clusters would be resident all at once, and so read everything before it writes anything. Unused
  // shared memory holds it to a wave at a time.
  const bool is_short = slices.cluster() > 0 && side_input(pass).data == nullptr && blocks <= int64_t{3} * wave;
  const int least_bytes = is_short ? std::min(kMostForwardBytes, kHopperSharedBytes / kBusyThreads * cut.threads) : 0;
  const gpu::Grid grid{.blocks = blocks,
                       .threads = cut.threads,
                       .shared_bytes = std::max(shared_bytes(pass, cut), least_bytes),
                       .most_shared_bytes = kMostForwardBytes};
  const auto kernel = choose_kernel(pass);
  // These keep memory busy while the kernel ahead drains.
  const int prefetching_blocks = site.is_hopper() ? wave / (is_short ? 2 : 1) : 0;
  slices.launch(stream, kernel, grid, pass, cut, prefetching_blocks);
}

template <class Pass>
void run_backward(const Pass& pass, Arena& arena, const Site& site) {
  const Cut cut = cut_of(pass);
  const Slices slices(pass, cut, site, arena);
  int most_groups = std::max(gpu::multiprocessor_count(site.device) / cut.slices.value(), 1);
  // A thread sums all its rows in one chain. So a very large batch takes several waves of blocks.
  const int64_t wave_rows = int64_t{most_groups} * cut.teams * kLongestChain;
  const auto waves = static_cast<int>(std::max<int64_t>(ceil_div(pass.x.count, wave_rows), 1));
  const auto take_shares = [&](const Output& gradient) {
    const int64_t count = std::min<int64_t>(int64_t{waves} * most_groups, pass.x.count) * padded_width(pass);
    return Shares{.values = gradient.data == nullptr ? nullptr : arena.take<float>(count), .gradient = gradient};
  };
  const Shares weight = take_shares(pass.grad_weight);
  const Shares bias = take_shares(pass.grad_bias);
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  if (slices.cluster() > 0) most_groups = std::min(most_groups, resident_clusters(cut, site.device));
  const Schedule schedule = schedule_of(pass, cut, waves * most_groups);
  const gpu::Grid grid{.blocks = int64_t{schedule.groups} * cut.slices.value(),
                       .threads = cut.threads,
                       .shared_bytes = schedule.stages * stage_bytes(pass, cut),
                       .most_shared_bytes = kMostBackwardBytes};
  const auto kernel = choose_kernel(pass);
  slices.launch(stream, kernel, grid, pass, cut, schedule, weight.values, bias.values);

  const int width = static_cast<int>(pass.x.width);
  const auto blocks_of = [&](const Shares& shares) {
    return shares.values == nullptr ? 0 : ceil_div(width, kShareColumns);
  };
  stream.launch(add_shares, {.blocks = blocks_of(weight) + blocks_of(bias), .threads = kShareThreads}, weight, bias,
                blocks_of(weight), schedule.groups, width);
}

}  // namespace

void run_cuda(const Forward& pass, Arena& arena, const Site& site) { run_forward(pass, arena, site); }
void run_cuda(const Backward& pass, Arena& arena, const Site& site) { run_backward(pass, arena, site); }
void run_cuda(const GatedForward& pass, Arena& arena, const Site& site) { run_forward(pass, arena, site); }
void run_cuda(const GatedBackward& pass, Arena& arena, const Site& site) { run_backward(pass, arena, site); }

}  // namespace arcweld::norm
