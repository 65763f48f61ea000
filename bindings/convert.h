// DLPack in, exceptions out: what every bound function needs.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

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

// Calls `kFunction`, and raises Python's exception of the same name for each of ours.
template <auto kFunction>
struct Translated;

template <class Result, class... Params, Result (*kFunction)(Params...)>
struct Translated<kFunction> {
  static Result call(Params... params) {
    try {
      return kFunction(params...);
    } catch (const ValueError& error) {
      throw tvm::ffi::Error("ValueError", error.what(), "");
    } catch (const TypeError& error) {
      throw tvm::ffi::Error("TypeError", error.what(), "");
    } catch (const IndexError& error) {
      throw tvm::ffi::Error("IndexError", error.what(), "");
    } catch (const Error& error) {
      throw tvm::ffi::Error("RuntimeError", error.what(), "");
    }
  }
};

}  // namespace arcweld::binding

#define ARCWELD_BIND(name) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, arcweld::binding::Translated<arcweld::binding::name>::call)
