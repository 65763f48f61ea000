// Reduces tensors' shapes and strides to the fewest axes, and chooses the back end.
#include "layer/elementwise.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace arcweld::elementwise {
namespace {

// A 32-byte sector of the narrowest type.
constexpr int64_t kStripWidth = 16;

bool continues(const Axis& inner, const Axis& outer) {
  return std::ranges::equal(inner.strides, outer.strides,
                            [&](int64_t step, int64_t leap) { return step * inner.size == leap; });
}

Problem describe(const Formula& formula, std::span<const TensorView* const> tensors) {
  Problem problem{.formula = formula};
  std::array<Axis, kMaxRank> axes;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i] == nullptr) continue;
    const TensorView& tensor = *tensors[i];
    problem.operands[i] = {static_cast<std::byte*>(const_cast<void*>(tensor.data())), tensor.dtype()};
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      axes[axis].size = tensor.shape()[axis];
      if (axes[axis].size > 1) axes[axis].strides[i] = tensor.strides()[axis] * size_of(tensor.dtype());
    }
  }
  // Axes of size 1 have no stride here, so they come first, and each gives way to the next.
  const size_t output = tensors.size() - (tensors.back() == nullptr ? 2 : 1);
  std::ranges::sort(axes, {}, [&](const Axis& axis) { return std::abs(axis.strides[output]); });
  for (const Axis& axis : axes) {
    Axis& last = problem.axes[problem.rank - 1];
    if (last.size == 1) {
      last = axis;
    } else if (continues(last, axis)) {
      last.size *= axis.size;
    } else {
      problem.axes[problem.rank++] = axis;
    }
  }
  return problem;
}

// The axis along which an input's elements are adjacent, if that isn't the output's.
std::optional<int> transposed_axis(const Problem& problem) {
  for (int i = 0; i < input_count(problem.formula.operation); ++i) {
    const int64_t bytes = size_of(problem.operands[i].dtype);
    if (std::abs(problem.axes[0].strides[i]) <= bytes) continue;
    for (int axis = 1; axis < problem.rank; ++axis) {
      if (problem.axes[axis].strides[i] == bytes) return axis;
    }
  }
  return std::nullopt;
}

// Cuts the rows into strips, and walks down each along `axis`. Then all that is fetched of either side is soon used.
Problem in_strips(Problem problem, int axis) {
  Axis strips{.size = problem.axes[0].size / kStripWidth, .strides = problem.axes[0].strides};
  for (int64_t& stride : strips.strides) stride *= kStripWidth;
  problem.axes[0].size = kStripWidth;
  problem.axes[problem.rank++] = problem.axes[axis];
  problem.axes[axis] = strips;
  std::rotate(problem.axes.begin() + 1, problem.axes.begin() + problem.rank - 1, problem.axes.begin() + problem.rank);
  return problem;
}

}  // namespace

int64_t Problem::elements() const {
  int64_t product = 1;
  for (const Axis& axis : axes) product *= axis.size;
  return product;
}

Problem Problem::slice(int axis, int64_t first, int64_t count) const {
  Problem part = *this;
  part.axes[axis].size = count;
  for (int i = 0; i < kMostOperands; ++i) part.operands[i].data += first * axes[axis].strides[i];
  return part;
}

void run(const Formula& formula, std::initializer_list<const TensorView*> tensors, const Context& context) {
  const TensorView& first = **tensors.begin();
  const Site site = Site::of(first.device(), context);
  if (first.numel() == 0) return;

  const Problem problem = describe(formula, tensors);
  const int64_t width = problem.axes[0].size;
  const std::optional<int> across = transposed_axis(problem);
  if (!across || width < 2 * kStripWidth || problem.rank == kMaxRank) return site.run(problem);
  const int64_t ragged = width % kStripWidth;
  site.run(in_strips(problem, *across));
  if (ragged > 0) site.run(problem.slice(0, width - ragged, ragged));
}

}  // namespace arcweld::elementwise
