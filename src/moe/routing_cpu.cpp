// Dispatch and combine on the CPU. A task owns consecutive tokens, and all their rows.
#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "core/cpu.h"
#include "moe/routing.h"

namespace arcweld::moe {
namespace {

void zero_unowned_rows(const Groups& groups, void* matrix, const Rows& like, const Context& context) {
  const int64_t row_bytes = like.width * size_of(like.dtype);
  for (int index = 0; index <= groups.count; ++index) {
    const RowRange gap = groups.gap(index);
    if (gap.begin == gap.end) continue;
    std::byte* start = static_cast<std::byte*>(matrix) + gap.begin * row_bytes;
    cpu::parallel_ranges(gap.end - gap.begin, like.width, context, [&](int64_t first, int64_t end) {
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

struct Term {
  const float* values;
  float weight;
};

template <int kLanes>
ARCWELD_INLINE void sum_columns(std::span<const Term> terms, int64_t first, float* out) {
  std::array<float, kLanes> sums{};
  for (const Term& term : terms) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term.weight * term.values[first + lane];
  }
  std::ranges::copy(sums, out + first);
}

// A few columns at a time, so that the sums stay in registers and all rows stream in together.
ARCWELD_VECTORIZED void sum_terms(std::span<const Term> terms, int64_t width, float* out) {
  constexpr int kLanes = 32;
  const int64_t whole = width / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) sum_columns<kLanes>(terms, first, out);
  for (int64_t first = whole; first < width; ++first) sum_columns<1>(terms, first, out);
}

// Writes sums into a contiguous matrix of any float type.
class SumWriter {
 public:
  SumWriter(void* matrix, const Rows& like) : matrix_(matrix), dtype_(like.dtype), width_(like.width) {}

  [[nodiscard]] bool is_wanted() const { return matrix_ != nullptr; }

  void write(int64_t row, std::span<const Term> terms) {
    if (dtype_ == DType::kFloat32) return sum_terms(terms, width_, static_cast<float*>(matrix_) + row * width_);
    unrounded_.resize(width_);
    sum_terms(terms, width_, unrounded_.data());
    cpu::store_floats(unrounded_.data(), width_, matrix_, dtype_, row * width_);
  }

 private:
  void* matrix_;
  DType dtype_;
  int64_t width_;
  std::vector<float> unrounded_;
};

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
  cpu::parallel_ranges(slots.tokens, slots.per_token * problem.x.width, context, [&](int64_t first, int64_t end) {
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
  cpu::parallel_ranges(slots.tokens, slots.per_token * width, context, [&](int64_t first, int64_t end) {
    std::vector y(slots.per_token, FloatRows(problem.y));
    SumWriter out(problem.out, problem.y);
    std::vector<float> weights(slots.per_token, 1.0F);
    std::vector<Term> terms;
    for (int64_t token = first; token < end; ++token) {
      if (problem.weights.data != nullptr) cpu::load_row(problem.weights, token, weights.data());
      terms.clear();
      for (int slot = 0; slot < slots.per_token; ++slot) {
        const int row = slots.of_token(token)[slot];
        if (slots.has_row(row)) terms.push_back({y[slot][row], weights[slot]});
      }
      out.write(token, terms);
    }
  });
}

void run_cpu(const GatherBackward& problem, const Context& context) {
  const Slots& slots = problem.slots;
  const int64_t width = problem.y.width;
  cpu::parallel_ranges(slots.tokens, slots.per_token * width, context, [&](int64_t first, int64_t end) {
    FloatRows y(problem.y);
    FloatRows grad_out(problem.grad_out);
    FloatRows all_weights(problem.weights);
    SumWriter grad_y(problem.grad_y, problem.y);
    for (int64_t token = first; token < end; ++token) {
      const float* upstream = grad_out[token];
      const float* weights = all_weights[token];
      for (int slot = 0; slot < slots.per_token; ++slot) {
        const int row = slots.of_token(token)[slot];
        if (problem.grad_weights != nullptr) {
          const float sum = slots.has_row(row) ? dot(upstream, y[row], width) : 0.0F;
          cpu::store_floats(&sum, 1, problem.grad_weights, problem.weights.dtype, token * slots.per_token + slot);
        }
        if (grad_y.is_wanted() && slots.has_row(row)) grad_y.write(row, std::array{Term{upstream, weights[slot]}});
      }
    }
  });
  if (problem.grad_y != nullptr) zero_unowned_rows(slots.groups, problem.grad_y, problem.y, context);
}

}  // namespace arcweld::moe
