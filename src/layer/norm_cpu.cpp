// The norms on the CPU. A thread takes whole rows, in fp32: in place where they are that already, or else in a buffer.
#include <algorithm>
#include <array>

#include "core/activation.h"
#include "core/cpu.h"
#include "core/lane_sum.h"
#include "core/long_sum.h"
#include "layer/norm.h"
#include "layer/norm_math.h"

namespace arcweld::norm {
namespace {

constexpr int64_t kTaskElements = 1 << 14;

// A row in fp32. Forward leaves out what only backward needs, and the other way round.
struct Row {
  const float* x;
  const float* weight;
  const float* bias = nullptr;
  const float* dy = nullptr;
  float* result;
  float* grad_weight = nullptr;  // Running totals.
  float* grad_bias = nullptr;
};

constexpr int kLanes = 16;

// The fields of `Sums`, in their order.
using LaneSums = std::array<LaneSum<kLanes>, 4>;

template <bool kCentered, bool kBackward>
ARCWELD_INLINE void add_columns(LaneSums& lanes, const Row& row, int64_t column, int count, float pivot) {
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    const float d = kCentered ? row.x[column + i] - pivot : row.x[column + i];
    const float g = kBackward ? row.dy[column + i] * row.weight[column + i] : 0;
    if (kCentered) lanes[0][i] += d;
    lanes[1][i] += d * d;
    if (kCentered && kBackward) lanes[2][i] += g;
    if (kBackward) lanes[3][i] += g * d;
  }
}

// A long row is summed in runs, so that no lane is rounded more than a few dozen times.
template <bool kCentered, bool kBackward>
ARCWELD_INLINE Sums add_up(const Row& row, int64_t width, float pivot) {
  constexpr int64_t kRun = 1024;
  std::array<double, 4> totals{};
  for (int64_t first = 0; first < width; first += kRun) {
    LaneSums lanes;
    const int64_t end = std::min(first + kRun, width);
    int64_t column = first;
    for (; column + kLanes <= end; column += kLanes) {
      __builtin_prefetch(row.result + column, 1);  // Or the reads and the writes would wait for memory in turn.
      cpu::prefetch_ahead(row.x + column);
      if (kBackward) cpu::prefetch_ahead(row.dy + column);
      add_columns<kCentered, kBackward>(lanes, row, column, kLanes, pivot);
    }
    add_columns<kCentered, kBackward>(lanes, row, column, static_cast<int>(end - column), pivot);
    if (kCentered) totals[0] += lanes[0].total();
    totals[1] += lanes[1].total();
    if (kCentered && kBackward) totals[2] += lanes[2].total();
    if (kBackward) totals[3] += lanes[3].total();
  }
  const auto narrow = [&](int i) { return static_cast<float>(totals[i]); };
  return {.d = narrow(0), .dd = narrow(1), .g = narrow(2), .gd = narrow(3)};
}

template <bool kCentered, bool kBackward>
ARCWELD_INLINE void run_row(const Problem& problem, Row row) {
  const int64_t width = problem.x.width;
  Sums sums = add_up<kCentered, kBackward>(row, width, 0);
  const float pivot = kCentered ? better_pivot(sums, problem.inverse_width) : 0;
  if (pivot != 0) sums = add_up<kCentered, kBackward>(row, width, pivot);
  const Normalizer<kCentered> normalizer(sums, problem.inverse_width, problem.eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float normalized = normalizer.normalize(row.x[i] - pivot);
    if constexpr (kBackward) {
      const float dy = row.dy[i];
      row.result[i] = normalizer.gradient(normalized, dy, row.weight[i]);
      row.grad_weight[i] += dy * normalized;
      if (kCentered) row.grad_bias[i] += dy;
    } else {
      row.result[i] = kCentered ? normalized * row.weight[i] + row.bias[i] : normalized * row.weight[i];
    }
  }
}

ARCWELD_VECTORIZED void normalize_row(const Problem& problem, const Row& row) {
  problem.is_centered ? run_row<true, false>(problem, row) : run_row<false, false>(problem, row);
}

ARCWELD_VECTORIZED void differentiate_row(const Problem& problem, const Row& row) {
  problem.is_centered ? run_row<true, true>(problem, row) : run_row<false, true>(problem, row);
}

// `out` may be either input.
ARCWELD_VECTORIZED void add_rows(const float* a, const float* b, int64_t width, float* out) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = a[i] + b[i];
}

// `out` may be either input.
ARCWELD_VECTORIZED void apply_gate(const float* values, const float* gate, int64_t width, float* out) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = values[i] * silu(gate[i]);
}

// `row.result` holds the normalised row times the weight, and becomes the gate's gradient.
ARCWELD_VECTORIZED void differentiate_gate(const Row& row, const float* gate, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) row.result[i] *= row.dy[i] * activation_slope<Activation::kSilu>(gate[i]);
}

const float* read_row(const Rows& rows, int64_t row, float* buffer) {
  if (rows.dtype == DType::kFloat32 && rows.column_stride == 1) return rows.row<float>(row);
  cpu::load_row(rows, row, buffer);
  return buffer;
}

// Where to compute the row of `output` that starts at element `first`, before `finish_row`.
float* start_row(const Output& output, int64_t first, float* buffer) {
  return output.data != nullptr && output.dtype == DType::kFloat32 ? static_cast<float*>(output.data) + first : buffer;
}

void finish_row(const Output& output, int64_t first, const float* values, int64_t width) {
  if (output.data == nullptr || values == start_row(output, first, nullptr)) return;
  cpu::store_floats(values, width, output.data, output.dtype, first);
}

void widen_parameter(const Rows& parameter, float offset, int64_t width, float* out) {
  std::fill_n(out, width, 0.0F);
  if (parameter.data != nullptr) cpu::load_row(parameter, 0, out);
  if (offset != 0) std::for_each_n(out, width, [offset](float& value) { value += offset; });
}

// Leaves their sum in the first. They are added in order, in runs whose sums are then added in the same way.
void add_shares(float* shares, int64_t count, int64_t size) {
  constexpr int64_t kRun = 64;
  for (int64_t step = 1; step < count; step *= kRun) {
    for (int64_t share = step; share < count; share += step) {
      const int64_t first = share - share % (step * kRun);
      if (first < share) add_rows(shares + first * size, shares + share * size, size, shares + first * size);
    }
  }
}

// Consecutive rows, in tasks whose bounds don't depend on the number of threads.
class Tasks {
 public:
  // Each thread that has work gets three buffers of one row.
  Tasks(const Rows& x, int64_t least_rows, int64_t most_rows, const Context& context, Arena& arena)
      : x_(x),
        step_(std::min(most_rows, std::max(least_rows, ceil_div(kTaskElements, x.width)))),
        threads_(static_cast<int>(std::clamp<int64_t>(count(), 1, cpu::thread_count(context)))),
        buffers_(arena.take<float>(3 * x.width * threads_)) {}

  [[nodiscard]] int64_t count() const { return ceil_div(x_.count, step_); }

  template <class Visit>
  void for_each_row(const Visit& visit) const {
    cpu::parallel_for(count(), threads_, [&](int64_t task, int thread) {
      float* buffers = buffers_ + 3 * x_.width * thread;
      for (int64_t row = task * step_; row < std::min(x_.count, (task + 1) * step_); ++row) {
        visit(task, row, buffers, buffers + x_.width, buffers + 2 * x_.width);
      }
    });
  }

 private:
  const Rows& x_;
  int64_t step_;
  int threads_;
  float* buffers_;
};

template <class Pass>
void run_forward(const Pass& pass, Arena& arena, const Context& context) {
  const int64_t width = pass.x.width;
  const Tasks tasks(pass.x, 1, kTaskElements, context, arena);
  auto* weight = arena.take<float>(width);
  auto* bias = arena.take<float>(width);
  if (arena.is_measuring()) return;

  widen_parameter(pass.weight, pass.weight_offset, width, weight);
  widen_parameter(pass.bias, 0, width, bias);
  const Rows summed{.data = pass.summed.data, .dtype = pass.summed.dtype, .width = width, .strides = {width}};
  tasks.for_each_row([&](int64_t /*task*/, int64_t row, float* buffer, float* other_buffer, float* spare) {
    const int64_t first = row * width;
    const float* x = read_row(pass.x, row, buffer);
    if (pass.residual.data != nullptr) {
      float* exact = start_row(pass.summed, first, buffer);
      add_rows(x, read_row(pass.residual, row, other_buffer), width, exact);
      finish_row(pass.summed, first, exact, width);
      x = read_row(summed, row, buffer);
    }
    float* out = start_row(pass.out, first, other_buffer);
    normalize_row(pass, {.x = x, .weight = weight, .bias = bias, .result = out});
    if constexpr (kIsGated<Pass>) apply_gate(out, read_row(pass.gate, row, spare), width, out);
    finish_row(pass.out, first, out, width);
  });
}

// Each task adds to a share of its own of the parameters' gradients. A large batch has more of them.
template <class Pass>
void run_backward(const Pass& pass, Arena& arena, const Context& context) {
  constexpr int64_t kUsualTasks = 64;
  constexpr int64_t kLeastRows = 64;
  const int64_t width = pass.x.width;
  const Tasks tasks(pass.x, std::max(kLeastRows, ceil_div(pass.x.count, kUsualTasks)), kLongestChain, context, arena);
  const int64_t share_size = pass.is_centered ? 2 * width : width;
  const int64_t share_count = std::max<int64_t>(tasks.count(), 1);
  auto* shares = arena.take<float>(share_count * share_size);
  auto* weight = arena.take<float>(width);
  if (arena.is_measuring()) return;

  widen_parameter(pass.weight, pass.weight_offset, width, weight);
  std::fill_n(shares, share_count * share_size, 0.0F);
  tasks.for_each_row([&](int64_t task, int64_t row, float* buffer, float* other_buffer, float* spare) {
    const int64_t first = row * width;
    float* share = shares + task * share_size;
    const float* dy = read_row(pass.grad_out, row, other_buffer);
    if constexpr (kIsGated<Pass>) {
      const float* gate = read_row(pass.gate, row, spare);
      const Row gated{.x = read_row(pass.x, row, buffer), .weight = weight, .dy = dy, .result = buffer};
      normalize_row(pass, gated);
      differentiate_gate(gated, gate, width);
      if (pass.grad_gate.data != nullptr)
        cpu::store_floats(buffer, width, pass.grad_gate.data, pass.grad_gate.dtype, first);
      apply_gate(dy, gate, width, other_buffer);
      dy = other_buffer;
    }
    float* dx = start_row(pass.grad_x, first, buffer);
    differentiate_row(pass, {.x = read_row(pass.x, row, buffer),
                             .weight = weight,
                             .dy = dy,
                             .result = dx,
                             .grad_weight = share,
                             .grad_bias = share + width});
    if (pass.grad_summed.data != nullptr) add_rows(dx, read_row(pass.grad_summed, row, other_buffer), width, dx);
    finish_row(pass.grad_x, first, dx, width);
    finish_row(pass.grad_residual, first, dx, width);
  });
  add_shares(shares, share_count, share_size);
  finish_row(pass.grad_weight, 0, shares, width);
  finish_row(pass.grad_bias, 0, shares + width, width);
}

}  // namespace

void run_cpu(const Forward& pass, Arena& arena, const Context& context) { run_forward(pass, arena, context); }
void run_cpu(const Backward& pass, Arena& arena, const Context& context) { run_backward(pass, arena, context); }
void run_cpu(const GatedForward& pass, Arena& arena, const Context& context) { run_forward(pass, arena, context); }
void run_cpu(const GatedBackward& pass, Arena& arena, const Context& context) { run_backward(pass, arena, context); }

}  // namespace arcweld::norm
