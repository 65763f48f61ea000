// Declarative argument checks. A message names the op, the argument, what was expected and what came.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "arcweld/error.h"
#include "arcweld/tensor.h"
#include "core/common.h"
#include "core/text.h"

namespace arcweld {

// One dimension of an expected shape: a fixed size, or a name. The first tensor to use a name fixes its size.
// A shape may start with "...", which stands for any leading dimensions.
struct Dim {
  Dim(const char* name) : name(name) {}
  Dim(int size) : size(size) {}

  std::string_view name;
  int size = 0;
};

// Whether a stride of 0 makes several of a tensor's elements one, so that it can't be written.
bool is_broadcast(const TensorView& tensor);

class Checks {
 public:
  // The checks of one tensor, to be chained.
  class Argument {
   public:
    Argument(Checks& checks, std::string_view name, const TensorView& tensor)
        : checks_(checks), name_(name), tensor_(tensor) {}

    Argument& dtype(std::initializer_list<DType> allowed);
    Argument& floating() { return dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32}); }
    Argument& index() { return dtype({DType::kInt32, DType::kInt64}); }
    Argument& dtype_of(std::string_view other_name, const TensorView& other);
    Argument& shape(std::initializer_list<Dim> expected);
    Argument& contiguous();
    Argument& aligned(int64_t bytes);

   private:
    Checks& checks_;
    std::string_view name_;
    const TensorView& tensor_;
  };

  explicit Checks(std::string_view op) : op_(op) {}

  // Every tensor must have data, and be on the device of the first.
  Argument tensor(std::string_view name, const TensorView& tensor);
  void positive(std::string_view name, double value) const;
  // Narrows a positive factor, which must leave fp32 room for its reciprocal and its products.
  [[nodiscard]] float factor(std::string_view name, double value) const;
  void at_most(std::string_view name, int64_t value, int64_t limit) const;

  template <class Exception = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Exception(concat(op_, ": ", parts...));
  }

 private:
  struct NamedSize {
    std::string_view name;
    Dims sizes;
    std::string_view source;
  };

  [[nodiscard]] const NamedSize* find(std::string_view name) const;
  [[nodiscard]] bool matches(const Dim& dim, std::span<const int64_t> sizes, std::string_view source);
  [[nodiscard]] std::string describe(std::initializer_list<Dim> shape, std::string_view source) const;

  std::string_view op_;
  std::string_view first_tensor_;
  Device device_;
  std::vector<NamedSize> named_sizes_;
};

}  // namespace arcweld
