// Elementwise ops on the CPU, a tile of the first two axes at a time. Adjacent floats are used where they lie. Anything
// else passes through a buffer in the first-level cache.
#include <algorithm>

#include "core/cpu.h"
#include "layer/elementwise.h"

namespace arcweld::elementwise {
namespace {

constexpr int64_t kBufferSize = 1024;
// Only whole vectors are computed. A scalar loop for the rest might contract other products, and so change the bits.
constexpr int kLanes = 16;

struct Tile {
  // At most `most_rows` by `most_columns`.
  [[nodiscard]] Tile part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
    Tile result{operands, std::min(most_rows, rows - row), std::min(most_columns, columns - column)};
    for (cpu::Plane& operand : result.operands) {
      if (operand.data != nullptr) operand = operand.from(row, column);
    }
    return result;
  }

  std::array<cpu::Plane, kMostOperands> operands;
  int64_t rows;
  int64_t columns;
};

// The tile of the first two axes at `index` along all the others.
Tile plane_at(const Problem& problem, int64_t index) {
  Tile tile{.operands{}, .rows = problem.axes[1].size, .columns = problem.axes[0].size};
  for (int i = 0; i < kMostOperands; ++i) {
    auto [data, dtype] = problem.operands[i];
    int64_t rest = index;
    for (int axis = 2; axis < problem.rank; ++axis) {
      data += rest % problem.axes[axis].size * problem.axes[axis].strides[i];
      rest /= problem.axes[axis].size;
    }
    const int64_t bytes = size_of(dtype);
    tile.operands[i] = {data, dtype, {problem.axes[1].strides[i] / bytes, problem.axes[0].strides[i] / bytes}};
  }
  return tile;
}

// Cuts tiles of one shape into parts of at most `elements`, as wide as they can be.
class Grid {
 public:
  Grid(const Tile& shape, int64_t elements)
      : columns_(std::min(shape.columns, elements)),
        rows_(std::min(shape.rows, elements / columns_)),
        across_(ceil_div(shape.columns, columns_)),
        count_(across_ * ceil_div(shape.rows, rows_)) {}

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t part_elements() const { return rows_ * columns_; }
  [[nodiscard]] Tile part(const Tile& whole, int64_t index) const {
    return whole.part(index / across_ * rows_, index % across_ * columns_, rows_, columns_);
  }

 private:
  int64_t columns_;
  int64_t rows_;
  int64_t across_;
  int64_t count_;
};

template <class Kind>
constexpr bool kIsLight = std::is_same_v<Kind, ActivationTag<Activation::kIdentity>> ||
                          std::is_same_v<Kind, ActivationTag<Activation::kRelu>> ||
                          std::is_same_v<Kind, ActivationTag<Activation::kSquaredRelu>>;

template <Operation kOperation, class Kind>
ARCWELD_INLINE void compute_row(Kind kind, const Tile& tile, int64_t row) {
  constexpr int kInputs = input_count(kOperation);
  std::array<float*, operand_count(kOperation)> floats;
  for (size_t j = 0; j < floats.size(); ++j) {
    floats[j] = tile.operands[j].at<float>(row);
  }
  const auto compute_element = [&](int64_t i) __attribute__((always_inline)) {
    std::array<float, kInputs> inputs;
    for (int j = 0; j < kInputs; ++j) inputs[j] = floats[j][i];
    const auto outputs = evaluate<kOperation>(kind, inputs, 0);
    for (int j = 0; j < output_count(kOperation); ++j) floats[kInputs + j][i] = outputs[j];
  };
  // An output is apart from each input, or is that input. With little to compute, half vectors move memory faster.
  const int64_t columns = tile.columns / kLanes * kLanes;
  for (int64_t first = 0; first < columns; first += kLanes) {
    for (const float* operand : floats) cpu::prefetch_ahead(operand + first);
#pragma omp simd simdlen(kIsLight<Kind> ? kLanes / 2 : kLanes)
    for (int i = 0; i < kLanes; ++i) compute_element(first + i);
  }
}

// Computes the whole vectors of a tile of adjacent floats. Lambdas that weren't inlined would be compiled for the
// narrowest vectors only.
ARCWELD_VECTORIZED void compute(const Formula& formula, const Tile& tile) {
  with_operation(formula.operation, [&](auto operation) __attribute__((always_inline)) {
    with_kind<decltype(operation)::value>(formula.gating, [&](auto kind) __attribute__((always_inline)) {
      for (int64_t row = 0; row < tile.rows; ++row) compute_row<decltype(operation)::value>(kind, tile, row);
    });
  });
}

// The tile fits a buffer. If its rows aren't whole vectors, they are all packed into one.
void compute_in_buffers(const Formula& formula, const Tile& tile) {
  const int inputs = input_count(formula.operation);
  const int operands = operand_count(formula.operation);
  const int64_t size = tile.rows * tile.columns;
  const bool is_packed = tile.columns % kLanes != 0;
  alignas(64) float buffers[kMostOperands][kBufferSize];
  Tile floats = is_packed ? Tile{tile.operands, 1, round_up(size, kLanes)} : tile;
  for (int i = 0; i < operands; ++i) {
    if (!is_packed && cpu::has_float_rows(tile.operands[i])) continue;
    floats.operands[i] = cpu::floats(buffers[i], tile.columns);
    if (i >= inputs) continue;
    cpu::convert(tile.operands[i], floats.operands[i], tile.rows, tile.columns);
    std::fill(buffers[i] + size, buffers[i] + round_up(size, kLanes), 0.0F);
  }
  compute(formula, floats);
  for (int i = inputs; i < operands; ++i) {
    const bool needs_storing = floats.operands[i].data == buffers[i] && tile.operands[i].data != nullptr;
    if (needs_storing) cpu::convert(floats.operands[i], tile.operands[i], tile.rows, tile.columns);
  }
}

void fill(float value, const Tile& tile) {
  uint32_t element = 0;
  const cpu::Plane everywhere{&element, tile.operands[0].dtype, {0, 0}};
  cpu::convert(cpu::floats(&value), everywhere, 1, 1);
  cpu::convert(everywhere, tile.operands[0], tile.rows, tile.columns);
}

void run_tile(const Formula& formula, Tile tile) {
  if (formula.operation == Operation::kFill) return fill(formula.constant, tile);
  if (formula.operation == Operation::kCopy) {
    return cpu::convert(tile.operands[0], tile.operands[1], tile.rows, tile.columns);
  }
  const auto operands = std::span(tile.operands).first(operand_count(formula.operation));
  if (std::ranges::all_of(operands, cpu::has_float_rows)) {
    compute(formula, tile);
    tile = tile.part(0, tile.columns / kLanes * kLanes, tile.rows, kLanes);
    if (tile.columns == 0) return;
  }
  const Grid grid(tile, kBufferSize);
  for (int64_t index = 0; index < grid.count(); ++index) compute_in_buffers(formula, grid.part(tile, index));
}

}  // namespace

void run_cpu(const Problem& problem, const Context& context) {
  const Tile first_plane = plane_at(problem, 0);
  const Grid grid(first_plane, cpu::kTaskElements);
  const int64_t tiles = problem.elements() / (first_plane.rows * first_plane.columns) * grid.count();
  cpu::parallel_ranges(tiles, grid.part_elements(), context, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      run_tile(problem.formula, grid.part(plane_at(problem, index / grid.count()), index % grid.count()));
    }
  });
}

}  // namespace arcweld::elementwise
