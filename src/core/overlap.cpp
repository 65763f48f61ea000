#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

namespace arcweld {
namespace {

// Up to `most` steps of `length` each.
struct Step {
  int64_t length;
  int64_t most;
};

// The distances that some steps of each length add up to.
class Distances {
 public:
  void add(Step step) {
    if (step.length == 0 || step.most == 0) return;
    reach_ += step.length * step.most;
    const auto known = std::span(steps_).first(count_);
    const auto same = std::ranges::find(known, step.length, &Step::length);
    if (same != known.end()) {
      same->most += step.most;
    } else {
      steps_.at(count_++) = step;
    }
  }

  [[nodiscard]] int64_t reach() const { return reach_; }

  [[nodiscard]] bool has_any_within(int64_t low, int64_t high) {
    if (high < 0 || low > reach_) return false;
    const auto steps = std::span(steps_).first(count_);
    std::ranges::sort(steps, std::greater(), &Step::length);
    return search(steps, reach_, low, high);
  }

 private:
  // Tries each count of the longest step that leaves the rest in reach: in a sliced tensor, one or two.
  // NOLINTNEXTLINE(misc-no-recursion): one level for each axis.
  bool search(std::span<const Step> steps, int64_t reach, int64_t low, int64_t high) {
    if (steps.empty() || --tries_left_ < 0) return true;
    int64_t unit = 0;
    for (const Step& step : steps) unit = std::gcd(unit, step.length);
    if (high / unit * unit < low) return false;
    const auto [length, most] = steps.front();
    const int64_t rest = reach - length * most;
    const int64_t fewest = ceil_div(std::max<int64_t>(low - rest, 0), length);
    for (int64_t count = fewest; count <= std::min(most, high / length); ++count) {
      if (search(steps.subspan(1), rest, low - count * length, high - count * length)) return true;
    }
    return false;
  }

  std::array<Step, size_t{2} * kMaxRank> steps_{};
  size_t count_ = 0;
  int64_t reach_ = 0;
  int tries_left_ = 1 << 20;
};

// Adds a tensor's axes, in bytes. Returns the address of its lowest element.
int64_t add_axes(const TensorView& tensor, Distances& distances) {
  auto lowest = static_cast<int64_t>(reinterpret_cast<std::intptr_t>(tensor.data()));
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t most = tensor.shape()[axis] - 1;
    const int64_t stride = most > 0 ? tensor.strides()[axis] * size_of(tensor.dtype()) : 0;
    distances.add({.length = std::abs(stride), .most = most});
    lowest += std::min<int64_t>(stride, 0) * most;
  }
  return lowest;
}

}  // namespace

bool overlaps_itself(const TensorView& tensor) {
  if (tensor.numel() == 0) return false;
  if (is_broadcast(tensor)) return true;
  // Of two elements with one address, one is ahead along the first axis on which they differ. The later axes must
  // make up for that, and may go either way.
  Distances later;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    const int64_t most = tensor.shape()[axis] - 1;
    if (most == 0) continue;
    const int64_t length = std::abs(tensor.strides()[axis]);
    const int64_t target = later.reach() / 2 - length;
    Distances all = later;
    all.add({.length = length, .most = most - 1});
    if (all.has_any_within(target, target)) return true;
    later.add({.length = length, .most = 2 * most});
  }
  return false;
}

bool overlap(const TensorView& first, const TensorView& second) {
  if (first.numel() == 0 || second.numel() == 0) return false;
  // Walk up from the first's lowest element and down from the second's highest, and see if the two can meet.
  Distances distances;
  const int64_t second_lowest = add_axes(second, distances);
  const int64_t second_highest = second_lowest + distances.reach();
  const int64_t gap = second_highest - add_axes(first, distances);
  return distances.has_any_within(gap - size_of(first.dtype()) + 1, gap + size_of(second.dtype()) - 1);
}

bool coincide(const TensorView& first, const TensorView& second) {
  if (first.data() != second.data() || first.shape() != second.shape()) return false;
  for (int axis = 0; axis < first.rank(); ++axis) {
    if (first.shape()[axis] > 1 && first.strides()[axis] != second.strides()[axis]) return false;
  }
  return size_of(first.dtype()) == size_of(second.dtype());
}

void check_writable(const Checks& check, std::string_view name, const TensorView& tensor) {
  if (!overlaps_itself(tensor)) return;
  check.fail(name, " must not overlap itself, but has shape ", to_string(tensor.shape()), " and strides ",
             to_string(tensor.strides()));
}

void check_apart(const Checks& check, std::string_view input_name, const TensorView& input,
                 std::string_view output_name, const TensorView& output) {
  if (overlap(input, output)) check.fail(input_name, " must not overlap ", output_name, ", but they share memory");
}

void check_apart_or_same(const Checks& check, std::string_view input_name, const TensorView& input,
                         std::string_view output_name, const TensorView& output) {
  if (coincide(input, output) || !overlap(input, output)) return;
  check.fail(input_name, " must be ", output_name, " itself or not overlap it, but they partly share memory");
}

}  // namespace arcweld
