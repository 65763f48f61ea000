#include "core/checks.h"

#include <algorithm>
#include <cmath>

namespace arcweld {
namespace {

constexpr std::string_view kLeading = "...";
// Enough for most ops, in a block that is small enough for malloc's fast path.
constexpr size_t kUsualNames = 8;

// Names and shapes are so short that a call of memcmp costs more than the comparison.
template <class Range>
bool same(const Range& first, const Range& second) {
  return std::ranges::equal(first, second, [](auto left, auto right) { return left == right; });
}

}  // namespace

bool is_broadcast(const TensorView& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.strides()[axis] == 0 && tensor.shape()[axis] > 1) return tensor.numel() > 0;
  }
  return false;
}

Checks::Argument Checks::tensor(std::string_view name, const TensorView& tensor) {
  if (first_tensor_.empty()) {
    first_tensor_ = name;
    device_ = tensor.device();
  }
  if (tensor.device() != device_) {
    fail(name, " must be on ", to_string(device_), " like ", first_tensor_, ", but is on ", to_string(tensor.device()));
  }
  if (tensor.data() == nullptr && tensor.numel() > 0) fail(name, " must have data, but its pointer is null");
  return Argument(*this, name, tensor).aligned(size_of(tensor.dtype()));
}

void Checks::positive(std::string_view name, double value) const {
  if (!std::isfinite(value) || value <= 0) fail(name, " must be positive and finite, but is ", value);
}

float Checks::factor(std::string_view name, double value) const {
  if (value < 1e-30 || value > 1e30) fail(name, " must be between 1e-30 and 1e+30, but is ", value);
  return static_cast<float>(value);
}

void Checks::at_most(std::string_view name, int64_t value, int64_t limit) const {
  if (value > limit) fail(name, " must be at most ", limit, ", but is ", value);
}

const Checks::NamedSize* Checks::find(std::string_view name) const {
  const auto found = std::ranges::find_if(named_sizes_, [&](const NamedSize& each) { return same(each.name, name); });
  return found == named_sizes_.end() ? nullptr : &*found;
}

bool Checks::matches(const Dim& dim, std::span<const int64_t> sizes, std::string_view source) {
  if (dim.name.empty()) return sizes[0] == dim.size;
  if (const NamedSize* known = find(dim.name)) return same(std::span(known->sizes), sizes);
  named_sizes_.reserve(kUsualNames);
  named_sizes_.push_back({.name = dim.name, .sizes = Dims(sizes), .source = source});
  return true;
}

std::string Checks::describe(std::initializer_list<Dim> shape, std::string_view source) const {
  const auto label = [](const Dim& dim) { return dim.name.empty() ? concat(dim.size) : concat(dim.name); };
  std::string text = concat("[", join(shape, ", ", label), "]");
  std::string_view conjunction = " with ";
  for (const Dim& dim : shape) {
    const NamedSize* known = find(dim.name);
    if (known == nullptr || known->source == source) continue;
    const std::string sizes = dim.name == kLeading ? to_string(known->sizes) : concat(known->sizes[0]);
    text += concat(conjunction, dim.name, " = ", sizes, " as in ", known->source);
    conjunction = " and ";
  }
  return text;
}

Checks::Argument& Checks::Argument::dtype(std::initializer_list<DType> allowed) {
  if (std::ranges::count(allowed, tensor_.dtype()) == 0) {
    const std::string names = join(allowed, " or ", [](DType dtype) { return to_string(dtype); });
    checks_.fail<TypeError>(name_, " must be ", names, ", but is ", to_string(tensor_.dtype()));
  }
  return *this;
}

Checks::Argument& Checks::Argument::dtype_of(std::string_view other_name, const TensorView& other) {
  if (tensor_.dtype() != other.dtype()) {
    checks_.fail<TypeError>(name_, " must be ", to_string(other.dtype()), " like ", other_name, ", but is ",
                            to_string(tensor_.dtype()));
  }
  return *this;
}

Checks::Argument& Checks::Argument::shape(std::initializer_list<Dim> expected) {
  const bool has_leading = expected.size() > 0 && expected.begin()->name == kLeading;
  const int spare_rank = tensor_.rank() - static_cast<int>(expected.size()) + (has_leading ? 1 : 0);
  bool fits = has_leading ? spare_rank >= 0 : spare_rank == 0;
  const int64_t* next = tensor_.shape().begin();
  for (const Dim& dim : expected) {
    if (!fits) break;
    const int rank = dim.name == kLeading ? spare_rank : 1;
    fits = checks_.matches(dim, std::span(next, rank), name_);
    next += rank;
  }
  if (!fits) {
    checks_.fail(name_, " must have shape ", checks_.describe(expected, name_), ", but has shape ",
                 to_string(tensor_.shape()));
  }
  return *this;
}

Checks::Argument& Checks::Argument::contiguous() {
  if (!tensor_.is_contiguous()) {
    checks_.fail(name_, " must be contiguous, but has shape ", to_string(tensor_.shape()), " and strides ",
                 to_string(tensor_.strides()));
  }
  return *this;
}

Checks::Argument& Checks::Argument::aligned(int64_t bytes) {
  if (!is_aligned(tensor_.data(), bytes)) {
    checks_.fail(name_, " must be aligned to ", bytes, " bytes, but starts at ", tensor_.data());
  }
  return *this;
}

}  // namespace arcweld
