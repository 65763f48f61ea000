// Dispatch and combine on a GPU. Hopper runs the same kernels, with dependent launch.
//
// Work goes by token, so a token is read or written once however many slots it has, and nothing needs an atomic.
#include <algorithm>

#include "core/divisor.h"
#include "cuda/runtime.cuh"
#include "moe/pieces.cuh"
#include "moe/plan.h"
#include "moe/routing.h"

namespace arcweld::moe {
namespace {

using gpu::kWarpSize;

constexpr int kThreads = 256;

// The blocks at the start of a grid that zero the rows that nobody owns. Each looks after a few consecutive rows.
class Zeroers {
 public:
  Zeroers() = default;
  explicit Zeroers(const Groups& groups)
      : block_rows_(std::clamp(groups.rows / kEnoughBlocks, 1, kWarpSize)),
        blocks_(ceil_div(groups.rows, block_rows_)) {}

  [[nodiscard]] ARCWELD_INLINE int blocks() const { return blocks_; }

  // In every warp, lane i finds out about row i.
  template <class Cut>
  ARCWELD_DEVICE void run(const Groups& groups, void* matrix, int width) const {
    gpu::await_previous_kernel_then_release();
    const int first = gpu::block_index() * block_rows_;
    const int row = first + gpu::lane_index();
    const bool is_zeroed = gpu::lane_index() < block_rows_ && row < groups.rows && !is_owned(groups, row);
    for (unsigned left = __ballot_sync(gpu::kAllLanes, is_zeroed); left != 0; left &= left - 1) {
      for (int column = gpu::thread_index() * Cut::kSize; column < width; column += blockDim.x * Cut::kSize) {
        Cut::store(matrix, width, first + __ffs(left) - 1, column, {});
      }
    }
  }

 private:
  static constexpr int kEnoughBlocks = 256;

  ARCWELD_DEVICE static bool is_owned(const Groups& groups, int row) {
    int low = 0;  // Becomes the first expert that ends after `row`.
    for (int high = groups.count; low < high;) {
      const int middle = (low + high) / 2;
      if (groups.ends[middle] > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low < groups.count && groups.begins[low] <= row;
  }

  int block_rows_ = 1;
  int blocks_ = 0;
};

// A thread owns one piece of one token. Pieces are numbered through all tokens, so that no width leaves threads idle.
struct TokenPieces {
  Divisor per_token;
  int first_token;
  int count;
};

template <int kSlots>
ARCWELD_DEVICE void load_rows(const Slots& slots, int token, int first_slot, int (&rows)[kSlots]) {
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    rows[i] = first_slot + i < slots.per_token ? slots.of_token(token)[first_slot + i] : kSkipped;
  }
}

template <class Cut>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(const __grid_constant__ Scatter problem, const TokenPieces pieces, const Zeroers zeroers) {
  constexpr int kSlots = 4;
  const Slots& slots = problem.slots;
  const auto width = static_cast<int>(problem.x.width);
  if (gpu::block_index() < zeroers.blocks()) return zeroers.run<Cut>(slots.groups, problem.out, width);
  const int index = (gpu::block_index() - zeroers.blocks()) * kThreads + gpu::thread_index();
  if (index >= pieces.count) return;
  const int token = pieces.first_token + pieces.per_token.divide(index);
  const int column = pieces.per_token.remainder(index) * Cut::kSize;
  const auto* source = Cut::find(problem.x, token, column);
  gpu::prefetch_line(source);
  gpu::await_previous_kernel_then_release();

  const auto piece = Cut::load(source, problem.x, column);
  for (int first_slot = 0; first_slot < slots.per_token; first_slot += kSlots) {
    int rows[kSlots];
    load_rows(slots, token, first_slot, rows);
#pragma unroll
    for (const int row : rows) {
      if (slots.has_row(row)) Cut::store(problem.out, width, row, column, piece);
    }
  }
}

// A thread has the loads of `kSlots` slots in flight.
template <class Cut, int kSlots>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ Gather problem, const TokenPieces pieces) {
  const Slots& slots = problem.slots;
  const Rows& weights = problem.weights;
  const int index = gpu::block_index() * kThreads + gpu::thread_index();
  if (index >= pieces.count) return;
  const int token = pieces.first_token + pieces.per_token.divide(index);
  const int column = pieces.per_token.remainder(index) * Cut::kSize;
  const int64_t first_weight = weights.offset(token);
  gpu::await_previous_kernel_then_release();

  float sums[Cut::kSize] = {};
  for (int first_slot = 0; first_slot < slots.per_token; first_slot += kSlots) {
    int rows[kSlots];
    load_rows(slots, token, first_slot, rows);
    typename Cut::Piece terms[kSlots] = {};
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (slots.has_row(rows[i]))
        terms[i] = Cut::load(Cut::find_in_matrix(problem.y, rows[i], column), problem.y, column);
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (rows[i] < 0) continue;
      float weight = 1;
      if (weights.data != nullptr) {
        const int64_t at = first_weight + (first_slot + i) * weights.column_stride;
        weight = slots.has_row(rows[i]) ? gpu::load_float(weights.data, weights.dtype, at) : kNaN;
      }
#pragma unroll
      for (int j = 0; j < Cut::kSize; ++j) sums[j] = fmaf(weight, terms[i][j], sums[j]);
    }
  }
  Cut::store(problem.out, static_cast<int>(problem.y.width), token, column, Cut::Piece::rounded(sums));
}

constexpr int kBackwardDepth = 4;

// Only thread 0 gets the sum.
ARCWELD_DEVICE float sum_over_block(float value) {
  __shared__ float warp_sums[kThreads / kWarpSize];
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(gpu::kAllLanes, value, distance);
  if (gpu::lane_index() == 0) warp_sums[gpu::warp_index()] = value;
  __syncthreads();
  if (gpu::thread_index() > 0) return 0;
  for (int warp = 1; warp < static_cast<int>(blockDim.x) / kWarpSize; ++warp) value += warp_sums[warp];
  return value;
}

// A block owns one slot. A token's blocks run side by side, so all but one find its gradient in L2.
template <class Cut>
__global__ void __launch_bounds__(kThreads) gather_backward_kernel(const __grid_constant__ GatherBackward problem,
                                                                   const Divisor per_token, const Zeroers zeroers) {
  const Slots& slots = problem.slots;
  const Rows& weights = problem.weights;
  const auto width = static_cast<int>(problem.y.width);
  if (gpu::block_index() < zeroers.blocks()) return zeroers.run<Cut>(slots.groups, problem.grad_y, width);
  const int slot = gpu::block_index() - zeroers.blocks();
  const int token = per_token.divide(slot);
  const int step = static_cast<int>(blockDim.x) * Cut::kSize;
  const int64_t weight_at = weights.offset(token) + per_token.remainder(slot) * weights.column_stride;
  const auto* upstream = Cut::find(problem.grad_out, token, 0);
  gpu::await_previous_kernel_then_release();

  const int row = slots.rows[slot];
  const float weight = gpu::load_float(weights.data, weights.dtype, weight_at);
  const int end = slots.has_row(row) ? width : 0;
  float dot = 0;
  for (int first = gpu::thread_index() * Cut::kSize; first < end; first += kBackwardDepth * step) {
    typename Cut::Piece grads[kBackwardDepth] = {};
    typename Cut::Piece values[kBackwardDepth] = {};
#pragma unroll
    for (int i = 0; i < kBackwardDepth; ++i) {
      const int column = first + i * step;
      if (column >= end) break;
      grads[i] = Cut::load(upstream + column * problem.grad_out.column_stride, problem.grad_out, column);
      if (problem.grad_weights != nullptr)
        values[i] = Cut::load(Cut::find_in_matrix(problem.y, row, column), problem.y, column);
    }
#pragma unroll
    for (int i = 0; i < kBackwardDepth; ++i) {
      const int column = first + i * step;
      float scaled[Cut::kSize];
#pragma unroll
      for (int j = 0; j < Cut::kSize; ++j) {
        scaled[j] = weight * grads[i][j];
        dot = fmaf(grads[i][j], values[i][j], dot);
      }
      if (column < end && problem.grad_y != nullptr)
        Cut::store(problem.grad_y, width, row, column, Cut::Piece::rounded(scaled));
    }
  }
  if (problem.grad_weights == nullptr) return;
  dot = sum_over_block(dot);
  if (gpu::thread_index() == 0) gpu::store_float(problem.grad_weights, weights.dtype, slot, dot);
}

// Calls `visit` with the `Pieces` that suit the inputs, which all have one type and width, and a contiguous output.
template <class Visit>
void with_cut(const Visit& visit, const void* out, std::initializer_list<Rows> inputs) {
  const Rows& input = *inputs.begin();
  const auto is_vectorizable = [](const Rows& rows) { return rows.is_vectorizable(); };
  gpu::with_float_type(input.dtype, [&]<class T>(T) {
    const bool has_whole_pieces = input.width % gpu::kVectorSize<T> == 0 && is_aligned(out, 16);
    if (has_whole_pieces && std::all_of(inputs.begin(), inputs.end(), is_vectorizable)) return visit(Pieces<T, true>{});
    visit(Pieces<T, false>{});
  });
}

// Calls `launch(pieces, blocks)` at least once. Pieces are numbered in 31 bits, so many gigabytes take several calls.
template <class Cut, class Launch>
void for_each_launch(int tokens, int64_t width, const Launch& launch) {
  constexpr int kMostPieces = 1 << 28;
  if (width == 0) return;
  const auto per_token = static_cast<int>(ceil_div(width, Cut::kSize));
  const int most_tokens = kMostPieces / per_token;
  for (int first = 0; first < std::max(tokens, 1); first += most_tokens) {
    const int count = std::min(tokens - first, most_tokens) * per_token;
    launch(TokenPieces{Divisor(per_token), first, count}, ceil_div(count, kThreads));
  }
}

}  // namespace

void run_cuda(const Scatter& problem, Device device, const Context& context, bool dependent_launch) {
  const gpu::Stream stream(device, context, dependent_launch);
  const auto launch = [&]<class Cut>(Cut) {
    for_each_launch<Cut>(problem.slots.tokens, problem.x.width, [&](const TokenPieces& pieces, int blocks) {
      const Zeroers zeroers = pieces.first_token == 0 ? Zeroers(problem.slots.groups) : Zeroers();
      stream.launch(scatter_kernel<Cut>, {zeroers.blocks() + blocks, kThreads}, problem, pieces, zeroers);
    });
  };
  with_cut(launch, problem.out, {problem.x});
}

void run_cuda(const Gather& problem, Device device, const Context& context, bool dependent_launch) {
  const gpu::Stream stream(device, context, dependent_launch);
  const auto launch = [&]<class Cut>(Cut) {
    const auto kernel = problem.slots.per_token <= 2 ? gather_kernel<Cut, 2> : gather_kernel<Cut, 4>;
    for_each_launch<Cut>(problem.slots.tokens, problem.y.width, [&](const TokenPieces& pieces, int blocks) {
      stream.launch(kernel, {blocks, kThreads}, problem, pieces);
    });
  };
  with_cut(launch, problem.out, {problem.y});
}

void run_cuda(const GatherBackward& problem, Device device, const Context& context, bool dependent_launch) {
  const gpu::Stream stream(device, context, dependent_launch);
  const Slots& slots = problem.slots;
  const Zeroers zeroers = problem.grad_y != nullptr ? Zeroers(slots.groups) : Zeroers();
  const auto launch = [&]<class Cut>(Cut) {
    const auto warps = static_cast<int>(ceil_div(problem.y.width, kWarpSize * kBackwardDepth * Cut::kSize));
    const gpu::Grid grid{zeroers.blocks() + int64_t{slots.tokens} * slots.per_token,
                         std::clamp(warps * kWarpSize, kWarpSize, kThreads)};
    stream.launch(gather_backward_kernel<Cut>, grid, problem, Divisor(std::max(slots.per_token, 1)), zeroers);
  };
  with_cut(launch, problem.grad_y, {problem.y, problem.grad_out});
}

}  // namespace arcweld::moe
