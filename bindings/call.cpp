// DLPack in and exceptions out, through tvm-ffi.
#include "call.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include "arcweld/error.h"

namespace arcweld::binding {
namespace {

namespace ffi = tvm::ffi;

// Where a call's values stand.
enum Position : std::uint8_t { kWorkspace, kThreads, kForcePortable, kFirstNamed };

std::optional<DType> to_dtype(DLDataType type) {
  const auto is = [&](DLDataTypeCode code, std::uint8_t bits) { return type.code == code && type.bits == bits; };
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLUInt, 8)) return DType::kUInt8;
  if (is(kDLBool, 8)) return DType::kBool;
  return std::nullopt;
}

std::optional<Device> to_device(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  return std::nullopt;
}

Dims to_dims(ffi::ShapeView values) { return Dims(std::span(values.data(), values.size())); }

std::byte* first_byte(const ffi::TensorView& tensor) {
  return static_cast<std::byte*>(tensor.data_ptr()) + tensor.byte_offset();
}

bool is_none(const ffi::AnyView& value) { return value.type_index() == kTVMFFINone; }

auto& exported() {
  static std::map<std::string_view, Exports::Function> functions;
  return functions;
}

// Rethrows the `Error` that is being handled as Python's exception of the same name.
[[noreturn]] void rethrow_for_python() {
  try {
    throw;
  } catch (const ValueError& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const TypeError& error) {
    throw ffi::Error("TypeError", error.what(), "");
  } catch (const IndexError& error) {
    throw ffi::Error("IndexError", error.what(), "");
  } catch (const Error& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  }
}

// The exported function `name`, for calls whose arguments have these names in this order. So a call passes only values.
ffi::Function bind_names(const ffi::String& name, const ffi::Array<ffi::String>& arguments) {
  const auto found = exported().find(std::string(name));
  if (found == exported().end()) throw std::logic_error("this build has no function " + std::string(name));
  const std::vector<std::string> names(arguments.begin(), arguments.end());
  return ffi::Function::FromPacked([found, names](ffi::PackedArgs values, ffi::Any* result) {
    if (std::cmp_not_equal(values.size(), kFirstNamed + names.size())) throw std::logic_error("wrong number of values");
    try {
      Call call(found->first, names, values.data());
      found->second(call);
      if (const auto bytes = call.needed_bytes()) *result = static_cast<std::int64_t>(*bytes);
    } catch (const Error&) {
      rethrow_for_python();
    }
  });
}

}  // namespace

Call::Call(std::string_view function, std::span<const std::string> names, const ffi::AnyView* values)
    : function_(function), names_(names), values_(values) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    const auto tensor = values[kFirstNamed + i].try_cast<ffi::TensorView>();
    if (!tensor) continue;
    if (!to_dtype(tensor->dtype())) {
      throw TypeError(must(names[i], "be bfloat16, float16 or float32, or int32 or int64 if it holds indices, but is " +
                                         std::string(ffi::DLDataTypeToString(tensor->dtype()))));
    }
    const std::optional<Device> device = to_device(tensor->device());
    if (!device) {
      throw ValueError(must(
          names[i], "be on cpu or cuda, but is on DLPack device type " + std::to_string(tensor->device().device_type)));
    }
    if (tensor->ndim() > kMaxRank) {
      throw ValueError(must(names[i], "have at most " + std::to_string(kMaxRank) + " dimensions, but has " +
                                          std::to_string(tensor->ndim())));
    }
    if (!device_) device_ = device;
  }
}

std::string Call::op() const {
  return std::ranges::find(names_, "op") == names_.end() ? std::string(function_) : text("op");
}

MutableTensorView Call::tensor(std::string_view name) const {
  const auto tensor = value(name).cast<ffi::TensorView>();
  // NOLINTBEGIN(bugprone-unchecked-optional-access): the constructor has checked both.
  return {first_byte(tensor), to_dtype(tensor.dtype()).value(), to_dims(tensor.shape()), to_dims(tensor.strides()),
          to_device(tensor.device()).value()};
  // NOLINTEND(bugprone-unchecked-optional-access)
}

double Call::number(std::string_view name) const { return value(name).cast<double>(); }

std::int64_t Call::integer(std::string_view name) const { return value(name).cast<std::int64_t>(); }

bool Call::flag(std::string_view name) const { return value(name).cast<bool>(); }

bool Call::has(std::string_view name) const { return !is_none(value(name)); }

std::optional<MutableTensorView> Call::optional_tensor(std::string_view name) const {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::optional<double> Call::optional_number(std::string_view name) const {
  return has(name) ? std::optional(number(name)) : std::nullopt;
}

Context Call::context() const {
  Context context{.threads = values_[kThreads].cast<int>(), .force_portable = values_[kForcePortable].cast<bool>()};
  if (device_ && device_->is_cuda()) context.stream = TVMFFIEnvGetStream(kDLCUDA, device_->index);
  if (has_workspace()) {
    const auto bytes = values_[kWorkspace].cast<ffi::TensorView>();
    context.workspace = {first_byte(bytes), static_cast<std::size_t>(bytes.numel())};
  }
  return context;
}

bool Call::has_workspace() const { return !is_none(values_[kWorkspace]); }

const ffi::AnyView& Call::value(std::string_view name) const {
  // The first letters spare most calls of memcmp, which would double a decode op's time in C++.
  const auto found =
      std::ranges::find_if(names_, [&](std::string_view each) { return each.front() == name.front() && each == name; });
  if (found == names_.end()) {
    throw std::logic_error(std::string(function_) + " reads " + std::string(name) + ", which Python doesn't declare");
  }
  return values_[kFirstNamed + (found - names_.begin())];
}

std::string Call::text(std::string_view name) const { return value(name).cast<std::string>(); }

std::string Call::must(std::string_view name, const std::string& rest) const {
  return op() + ": " + std::string(name) + " must " + rest;
}

void Call::refuse_choice(std::string_view name, std::span<const std::string_view> spellings) const {
  std::string list;
  for (const std::string_view& each : spellings) {
    if (!list.empty()) list += &each == &spellings.back() ? " or " : ", ";
    list.append("'").append(each).append("'");
  }
  throw ValueError(must(name, "be " + list + ", but is '" + text(name) + "'"));
}

Exports::Exports(std::initializer_list<std::pair<const std::string_view, Function>> functions) noexcept {
  exported().insert(functions);
}

}  // namespace arcweld::binding

TVM_FFI_DLL_EXPORT_TYPED_FUNC(bind_names, arcweld::binding::bind_names)
