#include "convert.h"

#include <span>
#include <string>

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace arcweld::binding {
namespace {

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

Dims to_dims(tvm::ffi::ShapeView values) { return Dims(std::span(values.data(), values.size())); }

}  // namespace

MutableTensorView Arguments::view(std::string_view name, const Tensor& tensor) const {
  const auto must = [&](const std::string& rest) {
    return std::string(op_) + ": " + std::string(name) + " must " + rest;
  };
  const std::optional<DType> dtype = to_dtype(tensor.dtype());
  if (!dtype) {
    throw TypeError(must("be bfloat16, float16 or float32, or int32 or int64 if it holds indices, but is " +
                         std::string(tvm::ffi::DLDataTypeToString(tensor.dtype()))));
  }
  const std::optional<Device> device = to_device(tensor.device());
  if (!device) {
    throw ValueError(
        must("be on cpu or cuda, but is on DLPack device type " + std::to_string(tensor.device().device_type)));
  }
  if (tensor.ndim() > kMaxRank) {
    throw ValueError(
        must("have at most " + std::to_string(kMaxRank) + " dimensions, but has " + std::to_string(tensor.ndim())));
  }
  return {static_cast<std::byte*>(tensor.data_ptr()) + tensor.byte_offset(), *dtype, to_dims(tensor.shape()),
          to_dims(tensor.strides()), *device};
}

Context make_context(Device device, int threads, bool force_portable) {
  return {.stream = device.is_cuda() ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr,
          .threads = threads,
          .force_portable = force_portable};
}

void rethrow_for_python() {
  try {
    throw;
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

}  // namespace arcweld::binding
