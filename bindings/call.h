// One call from Python, whose arguments are read by the names that the op's declaration gives them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "arcweld/context.h"
#include "arcweld/tensor.h"

namespace tvm::ffi {
class AnyView;
}

namespace arcweld::binding {

// A string argument's values, each with its meaning.
template <class T>
using Choices = std::initializer_list<std::pair<std::string_view, T>>;

class Call {
 public:
  // `values` are the workspace, the CPU's threads, `force_portable`, and then one for each of `names`.
  // Refuses the first tensor that Arcweld can't view, so that errors don't depend on the order of reading.
  Call(std::string_view function, std::span<const std::string> names, const tvm::ffi::AnyView* values);

  // What errors name: the argument `op` if there is one, else the function.
  [[nodiscard]] std::string op() const;

  [[nodiscard]] MutableTensorView tensor(std::string_view name) const;
  [[nodiscard]] double number(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const;

  // False for None.
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] std::optional<MutableTensorView> optional_tensor(std::string_view name) const;
  [[nodiscard]] std::optional<double> optional_number(std::string_view name) const;

  template <class T>
  [[nodiscard]] T choice(std::string_view name, Choices<T> choices) const {
    const std::string given = text(name);
    for (const auto& [spelling, meaning] : choices) {
      if (given == spelling) return meaning;
    }
    std::vector<std::string_view> spellings;
    for (const auto& each : choices) spellings.push_back(each.first);
    refuse_choice(name, spellings);
  }

  // Its stream is the one that PyTorch has current on the first tensor's device.
  [[nodiscard]] Context context() const;

  // Without a workspace of just the right size, it only checks the arguments and asks for the bytes.
  template <class Measure, class Run, class... Args>
  void run_in_workspace(Measure measure, Run run, const Args&... args) {
    const Context given = context();
    const std::size_t bytes = measure(args..., given);
    if (has_workspace() && given.workspace.size() == bytes) {
      run(args..., given);
    } else {
      needed_bytes_ = bytes;
    }
  }
  [[nodiscard]] std::optional<std::size_t> needed_bytes() const { return needed_bytes_; }

 private:
  [[nodiscard]] bool has_workspace() const;
  [[nodiscard]] const tvm::ffi::AnyView& value(std::string_view name) const;
  [[nodiscard]] std::string text(std::string_view name) const;
  [[nodiscard]] std::string must(std::string_view name, const std::string& rest) const;
  [[noreturn]] void refuse_choice(std::string_view name, std::span<const std::string_view> spellings) const;

  std::string_view function_;
  std::span<const std::string> names_;
  const tvm::ffi::AnyView* values_;
  std::optional<Device> device_;
  std::optional<std::size_t> needed_bytes_;
};

// A global of this type makes its functions callable from Python.
struct Exports {
  using Function = void (*)(Call&);

  Exports(std::initializer_list<std::pair<const std::string_view, Function>> functions) noexcept;
};

}  // namespace arcweld::binding
