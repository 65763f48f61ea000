// Views of a fixed rank that know their strides, in elements, but not their sizes. Kernels take them by value.
//
// They are far smaller than `Rows`, which matters where latency does: each cache line of a kernel's parameters is a
// miss on its critical path. Indices that a call leaves off the end are 0.
#pragma once

#include <array>
#include <concepts>

#include "arcweld/tensor.h"
#include "core/common.h"

namespace arcweld {

template <size_t kRank, std::integral... Index>
ARCWELD_INLINE int64_t strided_offset(const std::array<int64_t, kRank>& strides, Index... indices) {
  static_assert(sizeof...(indices) <= kRank);
  int64_t offset = 0;
  size_t axis = 0;
  ((offset += indices * strides[axis++]), ...);
  return offset;
}

// Of elements of type T. With `void`, the kernel's template arguments say what they are.
template <class T, int kRank = 1>
struct Strided {
  [[nodiscard]] ARCWELD_INLINE int64_t offset(std::integral auto... indices) const {
    return strided_offset(strides, indices...);
  }

  template <class Element = T>
  [[nodiscard]] ARCWELD_INLINE Element* at(std::integral auto... indices) const {
    return static_cast<Element*>(data) + offset(indices...);
  }

  // The vector along the last axis.
  template <class Element = T>
  [[nodiscard]] ARCWELD_INLINE Strided<Element> line(std::integral auto... indices) const {
    return {at<Element>(indices...), {column_stride()}};
  }

  ARCWELD_INLINE auto& operator[](int64_t index) const
    requires(kRank == 1)
  {
    return *at(index);
  }

  [[nodiscard]] ARCWELD_INLINE int64_t column_stride() const { return strides[kRank - 1]; }

  T* data = nullptr;
  std::array<int64_t, kRank> strides{};
};

// Of elements whose type is known only at run time.
template <int kRank>
struct AnyStrided {
  AnyStrided() = default;
  AnyStrided(const void* data, DType dtype, const std::array<int64_t, kRank>& strides)
      : data(const_cast<void*>(data)),
        dtype(dtype),
        element_bytes(static_cast<int>(size_of(dtype))),
        strides(strides) {}

  [[nodiscard]] ARCWELD_INLINE int64_t offset(std::integral auto... indices) const {
    return strided_offset(strides, indices...);
  }

  template <class T>
  [[nodiscard]] ARCWELD_INLINE T* at(std::integral auto... indices) const {
    return static_cast<T*>(data) + offset(indices...);
  }

  [[nodiscard]] ARCWELD_INLINE const std::byte* address(std::integral auto... indices) const {
    return static_cast<const std::byte*>(data) + offset(indices...) * element_bytes;
  }

  [[nodiscard]] ARCWELD_INLINE int64_t column_stride() const { return strides[kRank - 1]; }

  template <class T>
  [[nodiscard]] Strided<T, kRank> as() const {
    return {static_cast<T*>(data), strides};
  }

  // What starts at that element.
  [[nodiscard]] AnyStrided from(std::integral auto... indices) const { return {address(indices...), dtype, strides}; }

  [[nodiscard]] AnyStrided transposed() const
    requires(kRank == 2)
  {
    return {data, dtype, {strides[1], strides[0]}};
  }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int element_bytes = sizeof(float);
  std::array<int64_t, kRank> strides{};
};

// A tensor as [B, T, heads, columns]. An axis that it lacks has stride 0.
using HeadVectors = AnyStrided<4>;
enum HeadVectorsAxis : std::uint8_t { kBatchAxis, kTokenAxis, kHeadAxis };

}  // namespace arcweld
