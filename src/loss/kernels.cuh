// The kernels that need no cluster. They run on every GPU, and take rows of any length.
#pragma once

#include "cuda/ptx_sm80.cuh"
#include "loss/slice.cuh"

namespace arcweld::loss {

// Each thread copies pieces of 16 bytes, and each warp's pieces start on a line.
ARCWELD_DEVICE void start_copying(const Body& body) {
  const int step = static_cast<int>(blockDim.x) * 16;
  int at = gpu::thread_index() * 16 - static_cast<int>(reinterpret_cast<std::uintptr_t>(body.global) % kLineBytes);
#pragma unroll 4
  for (at += at < 0 ? step : 0; at < body.bytes; at += step) gpu::copy_async_16(body.shared + at, body.global + at);
}

// The whole block calls this, and waits for the whole slice.
template <bool kHasTeacher>
ARCWELD_DEVICE void bring_in(const Slice<kHasTeacher>& slice) {
  start_copying(slice.logits_body());
  start_copying(slice.teacher_body());
  slice.copy_ends();
  gpu::commit_copies();
  gpu::await_copies<0>();
  __syncthreads();
}

// A block owns one slice of one row, and leaves its summary in `summaries`, which is [rows, slices].
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    summarize_slices(const __grid_constant__ Forward<Objective> pass, const __grid_constant__ Slicing slicing,
                     typename Objective::Fold::Summary* summaries) {
  using Summary = Objective::Fold::Summary;
  __shared__ WarpSummaries<Summary> of_warps;
  const int row = gpu::block_index() / slicing.count;
  const Slice<Objective::Fold::kHasTeacher> slice(pass.inputs, slicing, row, gpu::block_index() % slicing.count,
                                                  pass.objective.span.count);
  gpu::await_previous_kernel();

  const auto opened = pass.objective.open(row);
  Summary summary;
  if (opened.is_live) {
    bring_in(slice);
    of_warps.leave(slice.summarize(opened.fold, [](int /*round*/) {}));
    __syncthreads();
    if (gpu::warp_index() > 0) return;
    summary = of_warps.take(slicing);
    opened.fold.merge_lanes(summary, WarpLanes{});
  }
  if (gpu::thread_index() == 0) summaries[gpu::block_index()] = summary;
}

// A warp owns one row, and merges its parts.
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads)
    close_rows(const __grid_constant__ Forward<Objective> pass, Parts<typename Objective::Fold::Summary> parts) {
  const int row = gpu::warp_index_in_grid();
  gpu::await_previous_kernel();
  if (row >= pass.inputs.rows()) return;

  typename Objective::Fold::Summary summary;
  if (gpu::lane_index() < parts.count) summary = *parts.summaries.at(row, gpu::lane_index());
  const auto opened = pass.objective.open(row);
  for (int part = gpu::lane_index() + kWarpSize; part < parts.count; part += kWarpSize) {
    opened.fold.merge(summary, *parts.summaries.at(row, part));
  }
  opened.fold.merge_lanes(summary, WarpLanes{});
  if (gpu::lane_index() == 0) pass.close(row, opened, pass.sample(row), summary, pass.weight(), true);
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
    const Gradient gradient = pass.open(row);
    const Slice<Gradient::kHasTeacher> slice(pass.inputs, slicing, row, index % slicing.count, gradient.columns);
    if (gradient.columns > 0) bring_in(slice);
    slice.write_gradient(gradient, pass.gradient);
    __syncthreads();
  }
}

}  // namespace arcweld::loss
