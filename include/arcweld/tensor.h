// Non-owning, strided views of the caller's memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "arcweld/export.h"

namespace arcweld {

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kUInt8, kBool };

/// Bytes in one element.
constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8:
    case DType::kBool:
      return 1;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      return 8;
  }
  return 0;
}

/// PyTorch's name for the type, such as "bfloat16".
ARCWELD_API std::string_view to_string(DType dtype);

/// Where memory lives. The default is the host.
struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::kCuda, .index = index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::kCuda; }
  bool operator==(const Device&) const = default;
};

/// "cpu", "cuda:0" and so on.
ARCWELD_API std::string to_string(Device device);

/// The most dimensions that a tensor may have.
inline constexpr int kMaxRank = 8;

/// A shape, or strides counted in elements.
class ARCWELD_API Dims {
 public:
  Dims() = default;
  /// Throws ValueError on more than kMaxRank values.
  explicit Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::int64_t operator[](int axis) const { return values_[static_cast<std::size_t>(axis)]; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// "[4096, 2048]".
ARCWELD_API std::string to_string(const Dims& dims);

/// A tensor that an op reads. The constructors throw ValueError on a negative size, or strides of another rank.
class ARCWELD_API TensorView {
 public:
  /// A contiguous, row-major tensor.
  TensorView(const void* data, DType dtype, const Dims& shape, Device device = {});
  TensorView(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device);

  [[nodiscard]] const void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const Dims& strides() const { return strides_; }
  [[nodiscard]] int rank() const { return shape_.size(); }
  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] bool is_contiguous() const;

 private:
  const void* data_;
  DType dtype_;
  Device device_;
  Dims shape_;
  Dims strides_;
};

/// A tensor that an op writes. It must not overlap any other argument.
class MutableTensorView : public TensorView {
 public:
  MutableTensorView(void* data, DType dtype, const Dims& shape, Device device = {})
      : TensorView(data, dtype, shape, device) {}
  MutableTensorView(void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
      : TensorView(data, dtype, shape, strides, device) {}

  [[nodiscard]] void* mutable_data() const { return const_cast<void*>(data()); }
};

}  // namespace arcweld
