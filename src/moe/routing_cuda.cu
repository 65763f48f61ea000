// Dispatch and combine on a GPU. Hopper runs the same kernels, with PDL.
//
// Work goes by token, so a token is read or written once however many slots it has, and nothing needs an atomic.
#include <algorithm>
#include <array>
#include <bit>

#include "core/divisor.h"
#include "cuda/reduce.cuh"
#include "cuda/runtime.cuh"
#include "moe/pieces.cuh"
#include "moe/plan.h"
#include "moe/routing.h"
#include "moe/unowned_rows.cuh"

namespace arcweld::moe {
namespace {

using gpu::kWarpSize;

constexpr int kThreads = 128;

// Threads are numbered through all tokens, so that no width leaves any idle.
struct TokenThreads {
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

// A token's accesses wait for its rows, so the first threads of a grid ask L2 for those of all tokens, and for
// their weights if those are contiguous.
ARCWELD_DEVICE void prefetch_slots(const Slots& slots, const Rows& weights, int64_t thread) {
  constexpr int kLineSlots = 32;
  const int64_t slot = thread * kLineSlots;
  if (slot >= int64_t{slots.tokens} * slots.per_token) return;
  gpu::prefetch_line(slots.rows + slot);
  if (weights.rank == 1 && weights.strides[0] == slots.per_token && weights.column_stride == 1) {
    gpu::prefetch_line(static_cast<const std::byte*>(weights.data) + slot * size_of(weights.dtype));
  }
}

// Memory is slower at a steady mix of reads and writes than at long runs of each. So tokens come in phases, and the
// first few of each phase ask L2 for the whole of the next, in one burst.
struct Phases {
  static constexpr int kBurst = 16;  // The tokens that each of those asks for.

  static Phases of(const Rows& x) {
    constexpr int64_t kBytes = 4 * kMiB;
    const auto fitting = static_cast<uint32_t>(kBytes / (x.width * size_of(x.dtype)));
    return {static_cast<int>(std::bit_floor(std::max<uint32_t>(fitting, kBurst)))};
  }

  template <class Cut>
  ARCWELD_DEVICE void prefetch_next(const Rows& x, int token, int column) const {
    const int place = token & (tokens - 1);
    if (place * kBurst >= tokens) return;
    const int first = token - place + tokens + place * kBurst;
    const int end = static_cast<int>(min(int64_t{first} + kBurst, x.count));
#pragma unroll 1
    for (int ahead = first; ahead < end; ++ahead) gpu::prefetch_line(Cut::find(x, ahead, column));
  }

  int tokens;  // In each. A power of two.
};

// A thread owns one piece of one token.
template <class Cut>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(const __grid_constant__ Scatter problem, const TokenThreads threads, const Zeroers zeroers,
                   const Phases phases) {
  constexpr int kSlots = 4;
  const Slots& slots = problem.slots;
  const auto width = static_cast<int>(problem.x.width);
  const int block = gpu::block_index() - zeroers.blocks();
  if (block < 0) return zeroers.run<Cut>(slots.groups, problem.out, width, gpu::block_index());
  const int thread = block * kThreads + gpu::thread_index();
  if (thread >= threads.count) return;
  const int token = threads.first_token + threads.per_token.divide(thread);
  const int column = threads.per_token.remainder(thread) * Cut::kSize;
  const auto* source = Cut::find(problem.x, token, column);
  prefetch_slots(slots, Rows{}, thread);
  if (token < phases.tokens) gpu::prefetch_line(source);
  phases.prefetch_next<Cut>(problem.x, token, column);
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

// A thread's sums for `kDepth` pieces of a token, `step` columns apart. All but the first may lie past the end.
template <class Cut, int kDepth>
class Sums {
 public:
  using Terms = std::array<typename Cut::Piece, kDepth>;

  ARCWELD_DEVICE Sums(int first_column, int step, int width)
      : first_column_(first_column), step_(step), width_(width) {}

  ARCWELD_DEVICE void load(const Rows& matrix, int row, Terms& terms) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (exists(d)) terms[d] = Cut::load_from_matrix(matrix, row, column(d));
    }
  }

  ARCWELD_DEVICE void add(float weight, const Terms& terms) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int j = 0; j < Cut::kSize; ++j) sums_[d][j] = fmaf(weight, terms[d][j], sums_[d][j]);
    }
  }

  ARCWELD_DEVICE void store(void* matrix, int row) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (exists(d)) Cut::store(matrix, width_, row, column(d), Cut::Piece::rounded(sums_[d]));
    }
  }

 private:
  [[nodiscard]] ARCWELD_DEVICE int column(int d) const { return first_column_ + d * step_; }
  [[nodiscard]] ARCWELD_DEVICE bool exists(int d) const { return d == 0 || column(d) < width_; }

  int first_column_;
  int step_;
  int width_;
  float sums_[kDepth][Cut::kSize] = {};
};

// A thread owns `kDepth` pieces of one token, and loads them from `kSlots` rows at once.
template <class Cut, int kSlots, int kDepth>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ Gather problem, const TokenThreads threads) {
  const auto& [slots, y, weights, out] = problem;
  const int thread = gpu::block_index() * kThreads + gpu::thread_index();
  if (thread >= threads.count) return;
  const int token = threads.first_token + threads.per_token.divide(thread);
  Sums<Cut, kDepth> sums(threads.per_token.remainder(thread) * Cut::kSize, threads.per_token.value() * Cut::kSize,
                         static_cast<int>(y.width));
  const int64_t first_weight = weights.offset(token);
  prefetch_slots(slots, weights, thread);
  gpu::await_previous_kernel_then_release();

  for (int first_slot = 0; first_slot < slots.per_token; first_slot += kSlots) {
    int rows[kSlots];
    load_rows(slots, token, first_slot, rows);
    typename Sums<Cut, kDepth>::Terms terms[kSlots] = {};
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (slots.has_row(rows[i])) sums.load(y, rows[i], terms[i]);
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (rows[i] < 0) continue;
      float weight = 1;
      if (weights.data != nullptr) {
        const int64_t at = first_weight + (first_slot + i) * weights.column_stride;
        weight = slots.has_row(rows[i]) ? gpu::load_float(weights.data, weights.dtype, at) : kNaN;
      }
      sums.add(weight, terms[i]);
    }
  }
  sums.store(out, token);
}

constexpr int kMostBackwardThreads = 256;
constexpr int kBackwardDepth = 2;

template <class Cut, class Piece>
ARCWELD_DEVICE Piece scaled(float weight, const Piece& piece) {
  float values[Cut::kSize];
#pragma unroll
  for (int j = 0; j < Cut::kSize; ++j) values[j] = weight * piece[j];
  return Piece::rounded(values);
}

template <class Cut, class Piece>
ARCWELD_DEVICE float add_dot(const Piece& first, const Piece& second, float sum) {
#pragma unroll
  for (int j = 0; j < Cut::kSize; ++j) sum = fmaf(first[j], second[j], sum);
  return sum;
}

// Only thread 0 gets the sum.
ARCWELD_DEVICE float sum_over_block(float value) {
  __shared__ float warp_sums[kMostBackwardThreads / kWarpSize];
  value = gpu::warp_sum(value);
  if (gpu::lane_index() == 0) warp_sums[gpu::warp_index()] = value;
  __syncthreads();
  if (gpu::thread_index() > 0) return 0;
  for (int warp = 1; warp < static_cast<int>(blockDim.x) / kWarpSize; ++warp) value += warp_sums[warp];
  return value;
}

// A block owns one slot, and deals its pieces to its threads in turn. A token's blocks run side by side, so all but one
// find its gradient in L2.
template <class Cut>
__global__ void __launch_bounds__(kMostBackwardThreads)
    gather_backward_kernel(const __grid_constant__ GatherBackward problem, const Divisor per_token,
                           const Zeroers zeroers) {
  const auto& [slots, y, weights, grad_out, grad_y, grad_weights] = problem;
  const auto width = static_cast<int>(y.width);
  const int slot = gpu::block_index() - zeroers.blocks();
  if (slot < 0) return zeroers.run<Cut>(slots.groups, grad_y, width, gpu::block_index());
  const int token = per_token.divide(slot);
  const int first_column = gpu::thread_index() * Cut::kSize;
  const int step = static_cast<int>(blockDim.x) * Cut::kSize;
  const int64_t weight_at = weights.offset(token) + per_token.remainder(slot) * weights.column_stride;
  const auto* token_grad = Cut::find(grad_out, token, 0);
  const auto grad_at = [&](int column) { return token_grad + Cut::offset(grad_out, column); };
  prefetch_slots(slots, weights, int64_t{slot} * blockDim.x + gpu::thread_index());
#pragma unroll
  for (int d = 0; d < kBackwardDepth; ++d) {
    if (first_column + d * step < width) gpu::prefetch_line(grad_at(first_column + d * step));
  }
  gpu::await_previous_kernel_then_release();

  const int row = slots.rows[slot];
  const float weight = gpu::load_float(weights.data, weights.dtype, weight_at);
  const int end = slots.has_row(row) ? width : 0;
  float dot = 0;
  for (int first = first_column; first < end; first += kBackwardDepth * step) {
    typename Cut::Piece grads[kBackwardDepth] = {};
    typename Cut::Piece values[kBackwardDepth] = {};
#pragma unroll
    for (int d = 0; d < kBackwardDepth; ++d) {
      const int column = first + d * step;
      if (column < end) grads[d] = Cut::load(grad_at(column), grad_out, column);
      if (column < end && grad_weights != nullptr) values[d] = Cut::load_from_matrix(y, row, column);
    }
#pragma unroll
    for (int d = 0; d < kBackwardDepth; ++d) {
      const int column = first + d * step;
      dot = add_dot<Cut>(grads[d], values[d], dot);
      if (column < end && grad_y != nullptr) Cut::store(grad_y, width, row, column, scaled<Cut>(weight, grads[d]));
    }
  }
  if (grad_weights == nullptr) return;
  dot = sum_over_block(dot);
  if (gpu::thread_index() == 0) gpu::store_float(grad_weights, weights.dtype, slot, dot);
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

// Calls `launch(threads, blocks)`, even for no tokens. Threads are numbered in 31 bits, so many gigabytes take several.
template <class Launch>
void for_each_launch(int tokens, int64_t width, int thread_columns, const Launch& launch) {
  constexpr int kMostThreads = 1 << 27;
  if (width == 0) return;
  const auto per_token = static_cast<int>(ceil_div(width, thread_columns));
  const int most_tokens = kMostThreads / per_token;
  for (int first = 0; first < std::max(tokens, 1); first += most_tokens) {
    const int count = std::min(tokens - first, most_tokens) * per_token;
    launch(TokenThreads{Divisor(per_token), first, count}, ceil_div(count, kThreads));
  }
}

template <class Cut, int kSlots, int kDepth>
void launch_gather(const Gather& problem, const gpu::Stream& stream) {
  for_each_launch(problem.slots.tokens, problem.y.width, kDepth * Cut::kSize, [&](TokenThreads threads, int blocks) {
    stream.launch(gather_kernel<Cut, kSlots, kDepth>, {blocks, kThreads}, problem, threads);
  });
}

}  // namespace

void run_cuda(const Scatter& problem, const Site& site) {
  const gpu::Stream stream(site);
  const auto launch = [&]<class Cut>(Cut) {
    for_each_launch(problem.slots.tokens, problem.x.width, Cut::kSize, [&](TokenThreads threads, int blocks) {
      const Zeroers zeroers = threads.first_token == 0 ? Zeroers(problem.slots.groups) : Zeroers();
      stream.launch(scatter_kernel<Cut>, {zeroers.blocks() + blocks, kThreads}, problem, threads, zeroers,
                    Phases::of(problem.x));
    });
  };
  with_cut(launch, problem.out, {problem.x});
}

void run_cuda(const Gather& problem, const Site& site) {
  const gpu::Stream stream(site);
  // Four loads in flight cover the memory's latency. With more slots, eight save a small batch a round trip.
  const auto launch = [&]<class Cut>(Cut) {
    if constexpr (Cut::kHasWholeAccesses) {
      if (problem.slots.per_token <= 2) return launch_gather<Cut, 2, 2>(problem, stream);
      if (problem.slots.per_token > 4) return launch_gather<Cut, 8, 1>(problem, stream);
    }
    launch_gather<Cut, 4, 1>(problem, stream);
  };
  with_cut(launch, problem.out, {problem.y});
}

void run_cuda(const GatherBackward& problem, const Site& site) {
  const gpu::Stream stream(site);
  const Slots& slots = problem.slots;
  const Zeroers zeroers = problem.grad_y != nullptr ? Zeroers(slots.groups) : Zeroers();
  const auto launch = [&]<class Cut>(Cut) {
    const auto warps = static_cast<int>(ceil_div(problem.y.width, kWarpSize * kBackwardDepth * Cut::kSize));
    const gpu::Grid grid{zeroers.blocks() + int64_t{slots.tokens} * slots.per_token,
                         std::clamp(warps * kWarpSize, kWarpSize, kMostBackwardThreads)};
    stream.launch(gather_backward_kernel<Cut>, grid, problem, Divisor(std::max(slots.per_token, 1)), zeroers);
  };
  with_cut(launch, problem.grad_y, {problem.y, problem.grad_out});
}

}  // namespace arcweld::moe
