// Elementwise ops on the CPU, a piece at a time. Adjacent floats are used where they lie. Anything else passes through
// a buffer in the first-level cache.
#include <algorithm>

#include "core/cpu.h"
#include "layer/elementwise.h"

namespace arcweld::elementwise {
namespace {

constexpr int kBufferSize = 1024;
constexpr int64_t kTaskSize = int64_t{1} << 15;
// Only whole vectors are computed. A scalar loop for the rest might contract other products, and so change the bits.
constexpr int kLanes = 16;

using Floats = std::array<float*, kMostOperands>;

template <Operation kOperation, Activation kKind>
ARCWELD_INLINE void compute_as(Floats operands, int vectors, float constant) {
  constexpr int kInputs = input_count(kOperation);
  const auto compute_element = [&](int64_t i) __attribute__((always_inline)) {
    std::array<float, kInputs> inputs;
    for (int j = 0; j < kInputs; ++j) inputs[j] = operands[j][i];
    const auto outputs = evaluate<kOperation, kKind>(inputs, constant);
    for (int j = 0; j < output_count(kOperation); ++j) operands[kInputs + j][i] = outputs[j];
  };
  // An output is apart from each input, or is that input. With little to compute, half vectors move memory faster.
#pragma omp simd simdlen(has_kinds(kOperation) ? kLanes : kLanes / 2)
  for (int64_t i = 0; i < int64_t{vectors} * kLanes; ++i) compute_element(i);
}

// Lambdas that weren't inlined would be compiled for the narrowest vectors only.
ARCWELD_VECTORIZED void compute(const Formula& formula, const Floats& operands, int vectors) {
  with_operation(formula.operation, [&](auto operation) __attribute__((always_inline)) {
    with_kind<decltype(operation)::value>(formula.kind, [&](auto kind) __attribute__((always_inline)) {
      compute_as<decltype(operation)::value, decltype(kind)::value>(operands, vectors, formula.constant);
    });
  });
}

// Consecutive elements of a problem, which may span several rows.
class Piece {
 public:
  // As many elements from `first` to `end` as the buffers hold, or more if none is needed.
  Piece(const Problem& problem, int64_t first, int64_t end)
      : problem_(problem),
        row_(first / problem.axes[0].size),
        column_(first % problem.axes[0].size),
        size_(static_cast<int>(std::min(end - first, problem.axes[0].size - column_) / kLanes * kLanes)) {
    bool needs_buffers = size_ == 0;
    for (int i = 0; i < operand_count(problem.formula.operation); ++i) needs_buffers |= !is_usable_in_place(i);
    if (needs_buffers) size_ = static_cast<int>(std::min<int64_t>(end - first, kBufferSize));
  }

  [[nodiscard]] int size() const { return size_; }

  void run() const {
    const int inputs = input_count(problem_.formula.operation);
    const int operands = operand_count(problem_.formula.operation);
    alignas(64) float buffers[kMostOperands][kBufferSize];
    Floats floats{};
    for (int i = 0; i < operands; ++i) {
      floats[i] = is_usable_in_place(i) ? reinterpret_cast<float*>(address(i, row_, column_)) : buffers[i];
      if (i < inputs && floats[i] == buffers[i]) gather(i, buffers[i]);
    }
    compute(problem_.formula, floats, ceil_div(size_, kLanes));
    for (int i = inputs; i < operands; ++i) {
      if (floats[i] == buffers[i] && problem_.operands[i].data != nullptr) scatter(i, buffers[i]);
    }
  }

 private:
  [[nodiscard]] int64_t column_stride(int operand) const {
    return problem_.axes[0].strides[operand] / size_of(problem_.operands[operand].dtype);
  }

  [[nodiscard]] bool is_usable_in_place(int operand) const {
    return problem_.operands[operand].dtype == DType::kFloat32 && problem_.axes[0].strides[operand] == sizeof(float) &&
           size_ % kLanes == 0 && column_ + size_ <= problem_.axes[0].size;
  }

  [[nodiscard]] std::byte* address(int operand, int64_t row, int64_t column) const {
    int64_t offset = column * problem_.axes[0].strides[operand];
    for (int axis = 1; axis < problem_.rank; ++axis) {
      offset += row % problem_.axes[axis].size * problem_.axes[axis].strides[operand];
      row /= problem_.axes[axis].size;
    }
    return problem_.operands[operand].data + offset;
  }

  // Calls `visit(address, first, count)` for the piece's part of each row, where `first` counts within the piece.
  template <class Visit>
  void for_each_row(int operand, const Visit& visit) const {
    for (int64_t first = 0, row = row_, column = column_; first < size_; ++row, column = 0) {
      const int64_t count = std::min(size_ - first, problem_.axes[0].size - column);
      visit(address(operand, row, column), first, count);
      first += count;
    }
  }

  void gather(int operand, float* buffer) const {
    Rows run{.dtype = problem_.operands[operand].dtype, .count = 1, .column_stride = column_stride(operand)};
    for_each_row(operand, [&](const std::byte* data, int64_t first, int64_t count) {
      run.data = data;
      run.width = count;
      cpu::load_row(run, 0, buffer + first);
    });
    std::fill(buffer + size_, buffer + round_up(size_, kLanes), 0.0F);
  }

  void scatter(int operand, const float* buffer) const {
    const DType dtype = problem_.operands[operand].dtype;
    const int64_t stride = column_stride(operand);
    for_each_row(operand, [&](std::byte* data, int64_t first, int64_t count) {
      if (stride == 1) return cpu::store_floats(buffer + first, count, data, dtype, 0);
      for (int64_t i = 0; i < count; ++i) cpu::store_floats(buffer + first + i, 1, data, dtype, i * stride);
    });
  }

  const Problem& problem_;
  int64_t row_;
  int64_t column_;
  int size_;
};

}  // namespace

void run_cpu(const Problem& problem, const Context& context) {
  const int64_t elements = problem.elements();
  cpu::parallel_for(ceil_div(elements, kTaskSize), cpu::thread_count(context), [&](int64_t task, int /*thread*/) {
    const int64_t end = std::min(elements, (task + 1) * kTaskSize);
    for (int64_t first = task * kTaskSize; first < end;) {
      const Piece piece(problem, first, end);
      piece.run();
      first += piece.size();
    }
  });
}

}  // namespace arcweld::elementwise
