// The norms' forward kernel.
#pragma once

#include "core/silu.h"
#include "layer/norm_team.cuh"

namespace arcweld::norm {

template <class Pass>
int shared_bytes(const Pass& pass, const Cut& cut) {
  return cut.threads * cut.packs * (pieces_of(pass.x) + pieces_of(side_input(pass))) * 16;
}

template <bool kCentered>
ARCWELD_DEVICE void add_offsets(Sums& sums, const Pack& offsets) {
  if constexpr (kCentered) sums.d += sum_of(offsets);
#pragma unroll
  for (const float offset : offsets.values) sums.dd = fmaf(offset, offset, sums.dd);
}

template <class Layout, bool kCentered>
ARCWELD_DEVICE Pack scaled(const Forward& pass, const Normalizer<kCentered>& normalizer, Pack offsets, int column,
                           int count) {
  const Pack weight = load_weight<Layout>(pass, column, count);
  const Pack bias = kCentered ? load_parameter<Layout>(pass.bias, column, count) : Pack{};
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const float normalized = normalizer.normalize(offsets[i]);
    offsets[i] = kCentered ? fmaf(normalized, weight[i], bias[i]) : normalized * weight[i];
  }
  return offsets;
}

ARCWELD_DEVICE Pack gated(Pack pack, const Pack& gate) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) pack[i] *= silu(gate[i]);
  return pack;
}

// A team owns one slice of one row. Each thread copies its packs to slots in shared memory that no other thread
// touches, so they need no barrier, and the bytes in flight cost no registers.
template <bool kCentered, class Layout, class Pass>
__global__ void __launch_bounds__(kMaxThreads, std::is_same_v<Layout, General> ? 2 : 3)
    normalize_rows(const __grid_constant__ Pass pass, const __grid_constant__ Cut cut,
                   const __grid_constant__ Relay relay, int prefetching_blocks) {
  Team team(cut, relay);
  const int64_t row = int64_t{team.group()} * cut.teams + team.index();
  const bool has_residual = !kCentered && !kIsGated<Pass> && pass.residual.data != nullptr;
  const int width = static_cast<int>(pass.x.width);
  const int end = gpu::computed_here(row < pass.x.count ? min(width, (team.slice() + 1) * cut.slice_columns) : 0);

  // Pieces are laid out as [pack][x's, then the side input's][thread].
  const int threads = cut.threads;
  const DType x_dtype = Layout::dtype(pass.x.dtype);
  const DType dtype = has_residual ? Layout::dtype(pass.residual.dtype) : x_dtype;
  const bool has_side = has_residual || kIsGated<Pass>;
  const DType side_dtype = kIsGated<Pass> ? Layout::dtype(side_input(pass).dtype) : dtype;
  const int to_side = pieces_of(x_dtype) * threads;
  const int slot_step = to_side + (has_side ? pieces_of(side_dtype) * threads : 0);
  const auto for_each_pack = [&](const auto& visit) {
    uint4* slot = &gpu::dynamic_shared<uint4>() + gpu::thread_index();
#pragma unroll 1
    for (int column = team.first_column(); column < end; column += cut.column_step, slot += slot_step) {
      visit(slot, column, width - column);
    }
  };
  const auto stage = [&](const Rows& rows, int to_slot) {
    const std::byte* start = start_of<Layout>(rows, row);
    for_each_pack([&](uint4* slot, int column, int count) {
      stage_pack<Layout>(rows, start, column, count, slot + to_slot, threads);
    });
  };

  if (gpu::block_index() < prefetching_blocks) {
    team.prefetch(pass.x, row);
    team.prefetch(pass.residual, row);
    if constexpr (kIsGated<Pass>) team.prefetch(pass.gate, row);
    // Only row 0's team has anything to ask for. Cold parameters would cost the first blocks a latency for each pack.
    team.prefetch(pass.weight, row);
    team.prefetch(pass.bias, row);
  }
  gpu::await_previous_kernel();
  stage(pass.x, 0);
  if (has_side) stage(side_input(pass), to_side);
  gpu::commit_copies();
  gpu::await_copies<0>();

  if (has_residual) {
    std::byte* start = start_of<Layout>(pass.summed, row, width);
    for_each_pack([&](uint4* slot, int column, int count) {
      const Pack summed = plus(read_pack(slot, threads, x_dtype), read_pack(slot + to_side, threads, dtype));
      write_pack(summed, slot, threads, dtype);
      store_pack<Layout>(summed, pass.summed, start, column, count);
    });
  }

  float pivot = 0;
  const auto read_offsets = [&](const uint4* slot, int count) {
    Pack pack = read_pack(slot, threads, dtype);
    if constexpr (kCentered) subtract_pivot<Layout>(pack, pivot, count);
    return pack;
  };
  Sums sums;
  const auto add_up = [&](int exchange) {
    sums = {};
    for_each_pack(
        [&](const uint4* slot, int /*column*/, int count) { add_offsets<kCentered>(sums, read_offsets(slot, count)); });
    return team.add_up<kCentered ? kD | kDD : kDD>(sums, row, exchange);
  };
  if (!add_up(0)) return;
  if constexpr (kCentered) {
    pivot = better_pivot(sums, pass.inverse_width);
    if (team.must_repeat(pivot) && !add_up(1)) return;
  }

  std::byte* out = start_of<Layout>(pass.out, row, width);
  const Normalizer<kCentered> normalizer(sums, pass.inverse_width, pass.eps);
  for_each_pack([&](uint4* slot, int column, int count) {
    Pack pack = scaled<Layout>(pass, normalizer, read_offsets(slot, count), column, count);
    if constexpr (kIsGated<Pass>) pack = gated(pack, read_pack(slot + to_side, threads, side_dtype));
    store_pack<Layout>(pack, pass.out, out, column, count);
  });
}

}  // namespace arcweld::norm
