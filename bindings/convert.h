// DLPack in, exceptions out: what every bound function needs.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/stl.h>
#include <tvm/ffi/function.h>

#include "arcweld/context.h"
#include "arcweld/error.h"
#include "arcweld/tensor.h"

namespace arcweld::binding {

using Tensor = tvm::ffi::TensorView;
using OptionalTensor = std::optional<tvm::ffi::TensorView>;

// Converts one op's arguments. A tensor that has no Arcweld view is refused by name.
class Arguments {
 public:
  explicit Arguments(std::string_view op) : op_(op) {}

  [[nodiscard]] std::string_view op() const { return op_; }
  [[nodiscard]] MutableTensorView view(std::string_view name, const Tensor& tensor) const;
  [[nodiscard]] std::optional<MutableTensorView> view(std::string_view name, const OptionalTensor& tensor) const {
    return tensor ? std::optional(view(name, *tensor)) : std::nullopt;
  }

 private:
  std::string_view op_;
};

// The stream is the one that the caller's framework has current on `device`.
Context make_context(Device device, int threads, bool force_portable);

// An op with a workspace is called twice. Without one it checks its arguments and returns the bytes that it needs.
template <class Measure, class Run, class... Args>
std::int64_t measure_or_run(const OptionalTensor& workspace, Context context, Measure measure, Run run,
                            const Args&... args) {
  if (!workspace) return static_cast<std::int64_t>(measure(args..., context));
  const MutableTensorView bytes = Arguments("workspace").view("workspace", *workspace);
  context.workspace = {static_cast<std::byte*>(bytes.mutable_data()), static_cast<std::size_t>(bytes.numel())};
  run(args..., context);
  return bytes.numel();
}

// Out of line, so that it is compiled once for each type. tvm-ffi's own unpacking inlines an error message for every
// argument of every function, which takes most of a minute to optimise.
template <class T>
[[gnu::noinline]] T unpack(tvm::ffi::AnyView argument) {
  return argument.cast<T>();
}

// Rethrows the `Error` that is being handled as Python's exception of the same name.
[[noreturn]] void rethrow_for_python();

template <class Param>
using Packed = tvm::ffi::AnyView;

// Calls `kFunction` with its arguments unpacked.
template <auto kFunction>
struct Translated;

template <class Result, class... Params, Result (*kFunction)(Params...)>
struct Translated<kFunction> {
  static Result call(Packed<Params>... arguments) {
    try {
      return kFunction(unpack<std::remove_cvref_t<Params>>(arguments)...);
    } catch (const Error&) {
      rethrow_for_python();
    }
  }
};

}  // namespace arcweld::binding

#define ARCWELD_BIND(name) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, arcweld::binding::Translated<arcweld::binding::name>::call)
