// Dispatch and combine on the CPU. A task owns consecutive tokens, and all their rows.
#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/cpu.h"
#include "moe/routing.h"

namespace arcweld::moe {
namespace {

constexpr int64_t kTaskElements = 1 << 16;

// Calls `visit(first, end)` for ranges that cover `count` items of `elements` each.
template <class Visit>
void for_each_range(int64_t count, int64_t elements, const Context& context, const Visit& visit) {
  const int64_t step = ceil_div(kTaskElements, std::max<int64_t>(elements, 1));
  cpu::parallel_for(ceil_div(count, step), cpu::thread_count(context),
                    [&](int64_t task, int /*thread*/) { visit(task * step, std::min((task + 1) * step, count)); });
}

void zero_unowned_rows(const Groups& groups, void* matrix, const Rows& like, const Context& context) {
  const int64_t row_bytes = like.width * size_of(like.dtype);
  for (int index = 0; index <= groups.count; ++index) {
    const RowRange gap = groups.gap(index);
    if (gap.begin == gap.end) continue;
    std::byte* start = static_cast<std::byte*>(matrix) + gap.begin * row_bytes;
    for_each_range(gap.end - gap.begin, like.width, context, [&](int64_t first, int64_t end) {
      std::fill(start + first * row_bytes, start + end * row_bytes, std::byte{});
    });
  }
}

// Gives a tensor's rows as adjacent floats, and copies only those that aren't.
class FloatRows {
 public:
  explicit FloatRows(const Rows& rows) : rows_(rows) {}

  // Valid until the next call.
  const float* operator[](int64_t index) {
    if (rows_.dtype == DType::kFloat32 && rows_.column_stride == 1) return rows_.row<float>(index);
    copy_.resize(rows_.width);
    cpu::load_row(rows_, index, copy_.data());
    return copy_.data();
  }

 private:
  const Rows& rows_;
  std::vector<float> copy_;
};

// `Bits` is an integer of the elements' size, so that NaNs keep theirs.
template <class Bits>
void copy_row(const Rows& rows, int64_t index, void* matrix, int64_t row) {
  const Bits* from = rows.row<Bits>(index);
  Bits* to = static_cast<Bits*>(matrix) + row * rows.width;
  if (rows.column_stride == 1) return void(std::copy_n(from, rows.width, to));
  for (int64_t i = 0; i < rows.width; ++i) std::memcpy(to + i, from + i * rows.column_stride, sizeof(Bits));
}

ARCWELD_VECTORIZED void add_scaled(const float* values, float weight, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * values[i];
}

ARCWELD_VECTORIZED void scale(const float* values, float weight, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = weight * values[i];
}

// The order of the sum depends on `count` alone.
ARCWELD_VECTORIZED float dot(const float* first, const float* second, int64_t count) {
  constexpr int kLanes = 32;
  std::array<float, kLanes> sums{};
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += first[i + lane] * second[i + lane];
  }
  for (int64_t i = whole; i < count; ++i) sums[i - whole] += first[i] * second[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

}  // namespace

void run_cpu(const Scatter& problem, const Context& context) {
  const Slots& slots = problem.slots;
  const auto copy = problem.x.dtype == DType::kFloat32 ? copy_row<uint32_t> : copy_row<std::uint16_t>;
  for_each_range(slots.tokens, slots.per_token * problem.x.width, context, [&](int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) {
      for (const int row : std::span(slots.of_token(token), slots.per_token)) {
        if (slots.has_row(row)) copy(problem.x, token, problem.out, row);
      }
    }
  });
  zero_unowned_rows(slots.groups, problem.out, problem.x, context);
}

void run_cpu(const Gather& problem, const Context& context) {
  const Slots& slots = problem.slots;
  const int64_t width = problem.y.width;
  for_each_range(slots.tokens, slots.per_token * width, context, [&](int64_t first, int64_t end) {
    FloatRows y(problem.y);
    std::vector<float> weights(slots.per_token, 1.0F);
    std::vector<float> sums(width);
    for (int64_t token = first; token < end; ++token) {
      if (problem.weights.data != nullptr) cpu::load_row(problem.weights, token, weights.data());
      std::ranges::fill(sums, 0.0F);
      for (int slot = 0; slot < slots.per_token; ++slot) {
        const int row = slots.of_token(token)[slot];
        if (slots.has_row(row)) add_scaled(y[row], weights[slot], width, sums.data());
      }
      cpu::store_floats(sums.data(), width, problem.out, problem.y.dtype, token * width);
    }
  });
}

void run_cpu(const GatherBackward& problem, const Context& context) {
  const Slots& slots = problem.slots;
  const int64_t width = problem.y.width;
  for_each_range(slots.tokens, slots.per_token * width, context, [&](int64_t first, int64_t end) {
    FloatRows y(problem.y);
    FloatRows grad_out(problem.grad_out);
    FloatRows all_weights(problem.weights);
    std::vector<float> scaled(width);
    for (int64_t token = first; token < end; ++token) {
      const float* upstream = grad_out[token];
      const float* weights = all_weights[token];
      for (int slot = 0; slot < slots.per_token; ++slot) {
        const int row = slots.of_token(token)[slot];
        if (problem.grad_weights != nullptr) {
          const float sum = slots.has_row(row) ? dot(upstream, y[row], width) : 0.0F;
          cpu::store_floats(&sum, 1, problem.grad_weights, problem.weights.dtype, token * slots.per_token + slot);
        }
        if (problem.grad_y != nullptr && slots.has_row(row)) {
          scale(upstream, weights[slot], width, scaled.data());
          cpu::store_floats(scaled.data(), width, problem.grad_y, problem.y.dtype, row * width);
        }
      }
    }
  });
  if (problem.grad_y != nullptr) zero_unowned_rows(slots.groups, problem.grad_y, problem.y, context);
}

}  // namespace arcweld::moe
