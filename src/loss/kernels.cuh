// The kernels that need no cluster. They run on every GPU, and take rows of any length.
#pragma once

#include "loss/slice.cuh"

namespace arcweld::loss {

// A block owns one slice of one row, and leaves its summary in `summaries`, which is [rows, slices].
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    summarize_slices(const __grid_constant__ Forward<Objective> pass, const __grid_constant__ Slicing slicing,
                     typename Objective::Fold::Summary* summaries) {
  const int row = gpu::block_index() / slicing.count;
  Slice<Objective::Fold::kHasTeacher> slice(pass.inputs, slicing, row, gpu::block_index() % slicing.count);
  gpu::await_previous_kernel();

  const auto opened = pass.objective.open(row);
  if (!opened.is_live) return;
  slice.stage(pass.objective.span.count);
  const auto summary = slice.summarize(opened.fold);
  if (gpu::thread_index() == 0) summaries[gpu::block_index()] = summary;
}

// A warp owns one row, and merges its parts.
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads)
    close_rows(const __grid_constant__ Forward<Objective> pass, Parts<typename Objective::Fold::Summary> parts) {
  const int row = gpu::warp_index_in_grid();
  gpu::await_previous_kernel();
  if (row >= pass.inputs.rows()) return;

  // Loaded before it is known to be wanted, so that the latencies overlap.
  typename Objective::Fold::Summary summary;
  if (gpu::lane_index() < parts.count) summary = parts.at(row, gpu::lane_index());
  const auto opened = pass.objective.open(row);
  if (opened.is_live) {
    for (int part = gpu::lane_index() + kWarpSize; part < parts.count; part += kWarpSize) {
      opened.fold.merge(summary, parts.at(row, part));
    }
    opened.fold.merge_lanes(summary, WarpLanes{});
  } else {
    summary = {};
  }
  if (gpu::lane_index() == 0) pass.close(row, opened, summary, pass.weight(), true);
}

// A block owns every `block_count()`th slice.
template <class Gradient>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    differentiate_slices(const __grid_constant__ Backward<Gradient> pass, const __grid_constant__ Slicing slicing) {
  gpu::await_previous_kernel();
  if (pass.is_done()) return;

  const auto slices = static_cast<uint32_t>(pass.inputs.rows() * slicing.count);
  for (uint32_t index = blockIdx.x; index < slices; index += gridDim.x) {
    const uint32_t row = index / slicing.count;
    Slice<Gradient::kHasTeacher> slice(pass.inputs, slicing, row, index % slicing.count);
    const Gradient gradient = pass.open(row);
    if (gradient.columns > 0) slice.stage(gradient.columns);
    slice.write_gradient(gradient, pass.gradient);
    __syncthreads();
  }
}

}  // namespace arcweld::loss
