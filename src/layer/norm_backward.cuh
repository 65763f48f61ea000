// The norms' backward kernels. They sum each row again, which costs no memory traffic, so forward saves nothing.
#pragma once

#include "layer/norm_team.cuh"

namespace arcweld::norm {

inline constexpr int kBackwardPacks = 2;

// A batch is one row for each of a block's teams. Group g takes batches g, g + groups and so on, counted from the end:
// those are the rows that the kernel ahead is likeliest to have left in L2.
struct Schedule {
  int64_t batches;
  int groups;
  int stages;  // Batches in flight: 1 or 2.
};

// Each group's share of a parameter's gradient.
struct Shares {
  float* values = nullptr;  // [groups, padded_width(width)]
  Output gradient;
};

ARCWELD_INLINE int padded_width(const Problem& problem) {
  return round_up(static_cast<int>(problem.x.width), kPackSize);
}

inline int stage_bytes(const Backward& pass, const Cut& cut) {
  return cut.threads * kBackwardPacks * (pieces_of(pass.x) + pieces_of(pass.grad_out) + pieces_of(pass.grad_summed)) *
         16;
}

// A thread's part of a row.
using Packs = Pack[kBackwardPacks];

template <bool kCentered>
ARCWELD_DEVICE Sums own_sums(const Packs& offsets, const Packs& dy, const Packs& weight) {
  Sums sums;
#pragma unroll
  for (int p = 0; p < kBackwardPacks; ++p) {
    if constexpr (kCentered) sums.d += sum_of(offsets[p]);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const float g = dy[p][i] * weight[p][i];
      sums.dd = fmaf(offsets[p][i], offsets[p][i], sums.dd);
      sums.gd = fmaf(g, offsets[p][i], sums.gd);
      if constexpr (kCentered) sums.g += g;
    }
  }
  return sums;
}

// Adds up the totals of a block's teams, in order, and stores them as its group's share. It overwrites a stage, whose
// two tensors take at least the room of one in fp32.
ARCWELD_DEVICE void store_share(const Packs& totals, float* share, int width, const Cut& cut, const Team& team) {
  const int columns = cut.slice_columns;
  const int first = team.slice() * columns;
  float* of_teams = &gpu::dynamic_shared<float>();
  __syncthreads();
#pragma unroll
  for (int p = 0; p < kBackwardPacks; ++p) {
    float* own = of_teams + team.index() * columns + team.first_column() - first + p * cut.column_step;
    write_pack(totals[p], reinterpret_cast<uint4*>(own), 1, DType::kFloat32);
  }
  __syncthreads();
  for (int column = 4 * gpu::thread_index(); column < min(columns, width - first); column += 4 * cut.threads) {
    float4 total{};
#pragma unroll 4
    for (int other = 0; other < cut.teams; ++other) {
      const float4 term = *reinterpret_cast<const float4*>(of_teams + other * columns + column);
      total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
    }
    *reinterpret_cast<float4*>(share + first + column) = total;
  }
}

// Persistent. A thread owns the same columns of all its team's rows, and keeps their weights and their parameters'
// gradients in registers. Its next rows are on their way to a ring of slots in shared memory that only it touches.
template <bool kCentered, class Layout>
__global__ void __launch_bounds__(kMaxThreads, 1)
    differentiate_rows(const __grid_constant__ Backward pass, const __grid_constant__ Cut cut,
                       const __grid_constant__ Relay relay, const __grid_constant__ Schedule schedule,
                       float* weight_shares, float* bias_shares) {
  Team team(cut, relay);
  const int width = static_cast<int>(pass.x.width);
  const bool has_grad_summed = !kCentered && pass.grad_summed.data != nullptr;
  const auto column_of = [&](int p) { return team.first_column() + p * cut.column_step; };
  const auto exists = [&](int64_t row) { return static_cast<uint64_t>(row) < static_cast<uint64_t>(pass.x.count); };
  const int64_t first_row = (schedule.batches - 1 - team.group()) * cut.teams + team.index();
  const int row_step = schedule.groups * cut.teams;

  // Pieces are laid out as [stage][pack][x's, then grad_out's, then grad_summed's][thread].
  const int threads = cut.threads;
  const int to_dy = pieces_of(Layout::dtype(pass.x.dtype)) * threads;
  const int to_summed = to_dy + pieces_of(Layout::dtype(pass.grad_out.dtype)) * threads;
  const int slot_step = to_summed + (has_grad_summed ? pieces_of(Layout::dtype(pass.grad_summed.dtype)) * threads : 0);
  const int stage_step = kBackwardPacks * slot_step;
  uint4* const own_slots = &gpu::dynamic_shared<uint4>() + gpu::thread_index();
  const auto request = [&](int64_t row, uint4* slots) {
    const auto stage_row = [&](const Rows& rows, int to_slot) {
      const std::byte* start = start_of<Layout>(rows, row);
#pragma unroll
      for (int p = 0; p < kBackwardPacks; ++p) {
        const int count = width - column_of(p);
        if (count > 0) stage_pack<Layout>(rows, start, column_of(p), count, slots + p * slot_step + to_slot, threads);
      }
    };
    if (exists(row)) {
      stage_row(pass.x, 0);
      stage_row(pass.grad_out, to_dy);
      if (has_grad_summed) stage_row(pass.grad_summed, to_summed);
    }
    gpu::commit_copies();
  };

  // Packs past a row's end are never copied, and so always read as 0.
#pragma unroll 1
  for (int piece = 0; piece < schedule.stages * stage_step; piece += threads) own_slots[piece] = {};
#pragma unroll 1
  for (int stage = 0; stage < schedule.stages && exists(first_row - stage * row_step); ++stage) {
    team.prefetch(pass.x, first_row - stage * row_step);
    team.prefetch(pass.grad_out, first_row - stage * row_step);
  }
  gpu::await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < schedule.stages; ++stage) {
    request(first_row - stage * row_step, own_slots + stage * stage_step);
  }

  Packs weight = {};
  Packs grad_weight = {};
  Packs grad_bias = {};
#pragma unroll
  for (int p = 0; p < kBackwardPacks; ++p) {
    if (column_of(p) < width) weight[p] = load_weight<General>(pass, column_of(p), width - column_of(p));
  }

  int to_stage = 0;
  for (int64_t row = first_row; row >= 0; row -= row_step) {
    uint4* const slots = own_slots + to_stage;
    to_stage = (schedule.stages - 1) * stage_step - to_stage;
    Packs offsets;
    Packs dy;
    Packs grad_summed;
    schedule.stages == 1 ? gpu::await_copies<0>() : gpu::await_copies<1>();
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
      const uint4* slot = slots + p * slot_step;
      offsets[p] = read_pack(slot, threads, Layout::dtype(pass.x.dtype));
      dy[p] = read_pack(slot + to_dy, threads, Layout::dtype(pass.grad_out.dtype));
      if (has_grad_summed) grad_summed[p] = read_pack(slot + to_summed, threads, Layout::dtype(pass.grad_summed.dtype));
    }
    request(row - schedule.stages * row_step, slots);

    Sums sums;
    const auto add_up = [&](int exchange) {
      sums = own_sums<kCentered>(offsets, dy, weight);
      return team.add_up<kCentered ? kD | kDD | kG | kGD : kDD | kGD>(sums, row, exchange);
    };
    if (!add_up(0)) continue;
    if constexpr (kCentered) {
      if (const float pivot = better_pivot(sums, pass.inverse_width); team.must_repeat(pivot)) {
#pragma unroll
        for (int p = 0; p < kBackwardPacks; ++p) {
          if (column_of(p) < width) subtract_pivot<Layout>(offsets[p], pivot, width - column_of(p));
        }
        if (!add_up(1)) continue;
      }
    }
    if (!exists(row)) continue;

    const Normalizer<kCentered> normalizer(sums, pass.inverse_width, pass.eps);
    Packs dx;
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float normalized = normalizer.normalize(offsets[p][i]);
        dx[p][i] = normalizer.gradient(normalized, dy[p][i], weight[p][i]);
        grad_weight[p][i] = fmaf(dy[p][i], normalized, grad_weight[p][i]);
        if constexpr (kCentered) grad_bias[p][i] += dy[p][i];
        if (has_grad_summed) dx[p][i] += grad_summed[p][i];
      }
    }
    const auto store_row = [&](const Output& output) {
      if (output.data == nullptr) return;
      std::byte* start = start_of<Layout>(output, row, width);
#pragma unroll
      for (int p = 0; p < kBackwardPacks; ++p) {
        if (column_of(p) < width) store_pack<Layout>(dx[p], output, start, column_of(p), width - column_of(p));
      }
    };
    store_row(pass.grad_x);
    if constexpr (!kCentered) store_row(pass.grad_residual);
  }

  const int64_t share = int64_t{team.group()} * padded_width(pass);
  if (weight_shares != nullptr) store_share(grad_weight, weight_shares + share, padded_width(pass), cut, team);
  if (kCentered && bias_shares != nullptr) store_share(grad_bias, bias_shares + share, padded_width(pass), cut, team);
}

inline constexpr int kShareColumns = 32;
inline constexpr int kShareThreads = 256;

// A block owns 32 columns of one parameter, the weight's blocks first. Eight threads span them, and 32 such sets take
// the groups in turn, so that a thread has only a few loads, all in flight at once.
__global__ void __launch_bounds__(kShareThreads)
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
    for (const float4& term : terms) total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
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
