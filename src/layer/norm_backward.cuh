// The norms' backward kernel. It sums each row again, which costs no memory traffic, so forward saves nothing.
#pragma once

#include "core/activation.h"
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

template <class Pass>
int stage_bytes(const Pass& pass, const Cut& cut) {
  return cut.threads * kBackwardPacks * (pieces_of(pass.x) + pieces_of(pass.grad_out) + pieces_of(side_input(pass))) *
         16;
}

// A thread's part of a row.
using Packs = Pack[kBackwardPacks];

// Where those packs lie.
struct OwnColumns {
  int first;
  int step;
  int width;

  [[nodiscard]] ARCWELD_DEVICE int of(int pack) const { return first + pack * step; }
  // The row's columns from the pack's first on: 0 or less for a pack past the end.
  [[nodiscard]] ARCWELD_DEVICE int left_at(int pack) const { return width - of(pack); }
};

ARCWELD_DEVICE bool has_row(const Backward& pass, int64_t row) {
  return static_cast<uint64_t>(row) < static_cast<uint64_t>(pass.x.count);
}

// A thread's slots in shared memory, which no other thread touches, and the rows on their way there. Pieces are laid
// out as [stage][pack][x's, then grad_out's, then the side input's][thread].
template <class Layout, class Pass>
class Ring {
 public:
  ARCWELD_DEVICE Ring(const Pass& pass, bool has_side, const OwnColumns& columns, int threads, int stages)
      : pass_(pass),
        columns_(columns),
        has_side_(has_side),
        threads_(threads),
        stages_(stages),
        to_dy_(room_for(pass.x)),
        to_side_(to_dy_ + room_for(pass.grad_out)),
        slot_step_(to_side_ + (has_side ? room_for(side_input(pass)) : 0)) {
    // Packs past a row's end are never copied, and so always read as 0.
#pragma unroll 1
    for (int piece = 0; piece < stages * kBackwardPacks * slot_step_; piece += threads) slot(0, 0)[piece] = {};
  }

  ARCWELD_DEVICE void request(int stage, int64_t row) const {
    if (has_row(pass_, row)) {
      request(pass_.x, row, stage, 0);
      request(pass_.grad_out, row, stage, to_dy_);
      if (has_side_) request(side_input(pass_), row, stage, to_side_);
    }
    gpu::commit_copies();
  }

  // Waits for the oldest request, which is that of `stage`.
  ARCWELD_DEVICE void take(int stage, Packs& x, Packs& dy, Packs& side) const {
    stages_ == 1 ? gpu::await_copies<0>() : gpu::await_copies<1>();
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
      x[p] = read(pass_.x, slot(stage, p));
      dy[p] = read(pass_.grad_out, slot(stage, p) + to_dy_);
      if (has_side_) side[p] = read(side_input(pass_), slot(stage, p) + to_side_);
    }
  }

 private:
  ARCWELD_DEVICE int room_for(const Rows& rows) const { return pieces_of(Layout::dtype(rows.dtype)) * threads_; }

  ARCWELD_DEVICE uint4* slot(int stage, int pack) const {
    const int piece = (stage * kBackwardPacks + pack) * slot_step_ + gpu::thread_index();
    return &gpu::dynamic_shared<uint4>() + piece;
  }

  ARCWELD_DEVICE Pack read(const Rows& rows, const uint4* pieces) const {
    return read_pack(pieces, threads_, Layout::dtype(rows.dtype));
  }

  ARCWELD_DEVICE void request(const Rows& rows, int64_t row, int stage, int to_pieces) const {
    const std::byte* start = start_of<Layout>(rows, row);
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
      if (columns_.left_at(p) <= 0) continue;
      stage_pack<Layout>(rows, start, columns_.of(p), columns_.left_at(p), slot(stage, p) + to_pieces, threads_);
    }
  }

  const Pass& pass_;
  OwnColumns columns_;
  bool has_side_;
  int threads_;
  int stages_;
  int to_dy_;
  int to_side_;
  int slot_step_;
};

// What a thread holds in registers: its columns of one row, their weights, and their parameters' running gradients.
template <bool kCentered, class Layout>
struct Held {
  OwnColumns columns;
  Packs offsets;
  Packs dy;
  Packs side;  // grad_summed, or the gate.
  Packs weight = {};
  Packs grad_weight = {};
  Packs grad_bias = {};

  ARCWELD_DEVICE void load_weights(const Problem& problem) {
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
      if (columns.left_at(p) > 0) weight[p] = load_weight<General>(problem, columns.of(p), columns.left_at(p));
    }
  }

  // Takes dy back through the gate. `side` becomes the gate's gradient, but for its factor of the normalised value.
  ARCWELD_DEVICE void pass_gate() {
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float gate = side[p][i];
        side[p][i] = dy[p][i] * weight[p][i] * activation_slope<Activation::kSilu>(gate);
        dy[p][i] *= silu(gate);
      }
    }
  }

  // The whole row's sums, about a better pivot if it needs one. False as for `Team::add_up`.
  [[nodiscard]] ARCWELD_DEVICE bool add_up(Sums& sums, Team& team, int64_t row, float inverse_width) {
    constexpr unsigned kFields = kCentered ? kD | kDD | kG | kGD : kDD | kGD;
    sums = own_sums();
    if (!team.add_up<kFields>(sums, row, 0)) return false;
    if constexpr (kCentered) {
      if (const float pivot = better_pivot(sums, inverse_width); team.must_repeat(pivot)) {
#pragma unroll
        for (int p = 0; p < kBackwardPacks; ++p) {
          if (columns.left_at(p) > 0) subtract_pivot<Layout>(offsets[p], pivot, columns.left_at(p));
        }
        sums = own_sums();
        return team.add_up<kFields>(sums, row, 1);
      }
    }
    return true;
  }

  [[nodiscard]] ARCWELD_DEVICE Sums own_sums() const {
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

  template <bool kGated>
  ARCWELD_DEVICE void differentiate(const Normalizer<kCentered>& normalizer, bool has_side, Packs& dx) {
#pragma unroll
    for (int p = 0; p < kBackwardPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float normalized = normalizer.normalize(offsets[p][i]);
        dx[p][i] = normalizer.gradient(normalized, dy[p][i], weight[p][i]);
        grad_weight[p][i] = fmaf(dy[p][i], normalized, grad_weight[p][i]);
        if constexpr (kCentered) grad_bias[p][i] += dy[p][i];
        if constexpr (kGated) side[p][i] *= normalized;
        if (has_side && !kGated) dx[p][i] += side[p][i];
      }
    }
  }
};

template <class Layout>
ARCWELD_DEVICE void store_row(const Packs& packs, const Output& output, int64_t row, const OwnColumns& columns) {
  if (output.data == nullptr) return;
  std::byte* start = start_of<Layout>(output, row, columns.width);
#pragma unroll
  for (int p = 0; p < kBackwardPacks; ++p) {
    if (columns.left_at(p) > 0) store_pack<Layout>(packs[p], output, start, columns.of(p), columns.left_at(p));
  }
}

// Adds up the totals of a block's teams, in order, and stores them as its group's share. It overwrites a stage, whose
// two tensors take at least the room of one in fp32.
ARCWELD_DEVICE void store_share(const Packs& totals, float* shares, int width, const Cut& cut, const Team& team) {
  if (shares == nullptr) return;
  const int columns = cut.slice_columns;
  const int first = team.slice() * columns;
  float* of_teams = &gpu::dynamic_shared<float>();
  __syncthreads();
#pragma unroll
  for (int p = 0; p < kBackwardPacks; ++p) {
    const int own = team.index() * columns + team.first_column() - first + p * cut.column_step;
    write_pack(totals[p], reinterpret_cast<uint4*>(of_teams + own), 1, DType::kFloat32);
  }
  __syncthreads();
  float* share = shares + int64_t{team.group()} * width + first;
  for (int column = 4 * gpu::thread_index(); column < min(columns, width - first); column += 4 * cut.threads) {
    float4 total{};
#pragma unroll 4
    for (int other = 0; other < cut.teams; ++other) {
      const int at = other * columns + column;
      total = plus(total, *reinterpret_cast<const float4*>(of_teams + at));
    }
    *reinterpret_cast<float4*>(share + column) = total;
  }
}

// Persistent. A thread owns the same columns of all its team's rows. It refills a stage of its ring as soon as it has
// taken that stage's row into registers, so loads stay in flight while the team sums and writes.
template <bool kCentered, class Layout, class Pass>
__global__ void __launch_bounds__(kMaxThreads, 1)
    differentiate_rows(const __grid_constant__ Pass pass, const __grid_constant__ Cut cut,
                       const __grid_constant__ Relay relay, const __grid_constant__ Schedule schedule,
                       float* weight_shares, float* bias_shares) {
  Team team(cut, relay);
  const bool has_side = kIsGated<Pass> || (!kCentered && side_input(pass).data != nullptr);
  const OwnColumns columns{team.first_column(), cut.column_step, static_cast<int>(pass.x.width)};
  const Ring<Layout, Pass> ring(pass, has_side, columns, cut.threads, schedule.stages);
  const int64_t first_row = (schedule.batches - 1 - team.group()) * cut.teams + team.index();
  const int64_t row_step = int64_t{schedule.groups} * cut.teams;

#pragma unroll 1
  for (int stage = 0; stage < schedule.stages && has_row(pass, first_row - stage * row_step); ++stage) {
    team.prefetch(pass.x, first_row - stage * row_step);
    team.prefetch(pass.grad_out, first_row - stage * row_step);
  }
  gpu::await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < schedule.stages; ++stage) ring.request(stage, first_row - stage * row_step);
  Held<kCentered, Layout> held{.columns = columns};
  held.load_weights(pass);

  int stage = 0;
  for (int64_t row = first_row; row >= 0; row -= row_step, stage = schedule.stages - 1 - stage) {
    ring.take(stage, held.offsets, held.dy, held.side);
    ring.request(stage, row - schedule.stages * row_step);
    if constexpr (kIsGated<Pass>) held.pass_gate();
    Sums sums;
    if (!held.add_up(sums, team, row, pass.inverse_width) || !has_row(pass, row)) continue;
    Packs dx;
    held.template differentiate<kIsGated<Pass>>(Normalizer<kCentered>(sums, pass.inverse_width, pass.eps), has_side,
                                                dx);
    store_row<Layout>(dx, pass.grad_x, row, columns);
    if constexpr (!kCentered) store_row<Layout>(kIsGated<Pass> ? held.side : dx, side_output(pass), row, columns);
  }

  store_share(held.grad_weight, weight_shares, padded_width(pass), cut, team);
  if constexpr (kCentered) store_share(held.grad_bias, bias_shares, padded_width(pass), cut, team);
}

}  // namespace arcweld::norm
