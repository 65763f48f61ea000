// Packs of eight adjacent columns, on their way between global memory, shared memory and registers.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/ptx_sm80.cuh"
#include "cuda/with_element.cuh"
#include "layer/norm.h"

namespace arcweld::norm {

inline constexpr int kPackSize = 8;

struct Pack {
  float values[kPackSize];

  ARCWELD_DEVICE float& operator[](int i) { return values[i]; }
  ARCWELD_DEVICE float operator[](int i) const { return values[i]; }
};

// The 16-byte pieces that hold a pack.
ARCWELD_INLINE constexpr int pieces_of(DType dtype) { return dtype == DType::kFloat32 ? 2 : 1; }
ARCWELD_INLINE constexpr int pieces_of(const Rows& rows) { return rows.data == nullptr ? 0 : pieces_of(rows.dtype); }

ARCWELD_INLINE int padded_width(const Problem& problem) {
  return round_up(static_cast<int>(problem.x.width), kPackSize);
}

// A pack's second piece lies `step` pieces after its first.
ARCWELD_DEVICE Pack read_pack(const uint4* pieces, int step, DType dtype) {
  Pack pack;
  gpu::with_element(dtype, [&]<class T>(T) {
    constexpr int kSize = gpu::kVectorSize<T>;
#pragma unroll
    for (int first = 0; first < kPackSize; first += kSize, pieces += step) {
      const uint4 bits = *pieces;
      const auto piece = std::bit_cast<gpu::Pack<T, kSize>>(bits);
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack[first + i] = piece[i];
    }
  });
  return pack;
}

ARCWELD_DEVICE void write_pack(const Pack& pack, uint4* pieces, int step, DType dtype) {
  gpu::with_element(dtype, [&]<class T>(T) {
    constexpr int kSize = gpu::kVectorSize<T>;
#pragma unroll
    for (int first = 0; first < kPackSize; first += kSize, pieces += step) {
      float values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = pack[first + i];
      *pieces = std::bit_cast<uint4>(gpu::Pack<T, kSize>::rounded(values));
    }
  });
}

// What a kernel knows of its tensors. It changes the speed, and never a bit of the results.
// Here every pack is whole and aligned, the rows have one dtype, and the parameters have one.
template <DType kDType, DType kParameterDType = kDType>
struct Plain {
  ARCWELD_DEVICE static constexpr DType dtype(DType /*actual*/) { return kDType; }
  ARCWELD_DEVICE static constexpr DType parameter_dtype(DType /*actual*/) { return kParameterDType; }
  ARCWELD_DEVICE static constexpr bool is_whole(int /*count*/) { return true; }
  ARCWELD_DEVICE static constexpr bool is_vector(const void* /*first*/, int /*count*/) { return true; }
  ARCWELD_DEVICE static constexpr int64_t column_stride(const Rows& /*rows*/) { return 1; }
};

inline bool is_plain(const Rows& rows, DType dtype) {
  return rows.data == nullptr || (rows.dtype == dtype && rows.width % kPackSize == 0 && rows.is_vectorizable());
}

inline bool is_plain(const Output& output, DType dtype) {
  return output.data == nullptr || (output.dtype == dtype && is_aligned(output.data, 16));
}

template <class... Tensors>
bool are_plain(DType dtype, const Tensors&... tensors) {
  return (is_plain(tensors, dtype) && ...);
}

// Here each pack finds out for itself.
struct General {
  ARCWELD_DEVICE static DType dtype(DType actual) { return actual; }
  ARCWELD_DEVICE static DType parameter_dtype(DType actual) { return actual; }
  ARCWELD_DEVICE static bool is_whole(int count) { return count >= kPackSize; }
  ARCWELD_DEVICE static bool is_vector(const void* first, int count) {
    return is_whole(count) && reinterpret_cast<std::uintptr_t>(first) % 16 == 0;
  }
  ARCWELD_DEVICE static int64_t column_stride(const Rows& rows) { return rows.column_stride; }
};

ARCWELD_DEVICE const std::byte* element_at(const void* data, DType dtype, int64_t index) {
  return static_cast<const std::byte*>(data) + index * (dtype == DType::kFloat32 ? 4 : 2);
}

// In what follows, `count` is the row's number of columns from the pack's first on. Those past it read as 0.

// All loads are issued before any is used.
ARCWELD_DEVICE Pack gather_pack(const void* first, DType dtype, int64_t stride, int count) {
  Pack pack;
  gpu::with_element(dtype, [&]<class T>(T zero) {
    T elements[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) elements[i] = i < count ? static_cast<const T*>(first)[i * stride] : zero;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) pack[i] = elements[i];
  });
  return pack;
}

template <class Layout>
ARCWELD_DEVICE Pack load_parameter(const Rows& parameter, int column, int count) {
  const DType dtype = Layout::parameter_dtype(parameter.dtype);
  const int64_t stride = Layout::column_stride(parameter);
  const void* first = element_at(parameter.data, dtype, column * stride);
  uint4 pieces[2] = {};
  if (parameter.data != nullptr) {
    if (stride != 1 || !Layout::is_vector(first, count)) return gather_pack(first, dtype, stride, count);
    pieces[0] = static_cast<const uint4*>(first)[0];
    if (dtype == DType::kFloat32) pieces[1] = static_cast<const uint4*>(first)[1];
  }
  return read_pack(pieces, 1, dtype);
}

template <class Layout>
ARCWELD_DEVICE Pack load_weight(const Problem& problem, int column, int count) {
  Pack weight = load_parameter<Layout>(problem.weight, column, count);
  if (problem.weight_offset != 0) {
#pragma unroll
    for (float& value : weight.values) value += problem.weight_offset;
  }
  return weight;
}

// Where a row starts.
template <class Layout>
ARCWELD_DEVICE const std::byte* start_of(const Rows& rows, int64_t row) {
  return gpu::computed_here(element_at(rows.data, Layout::dtype(rows.dtype), rows.offset(row)));
}

template <class Layout>
ARCWELD_DEVICE std::byte* start_of(const Output& output, int64_t row, int width) {
  return const_cast<std::byte*>(gpu::computed_here(element_at(output.data, Layout::dtype(output.dtype), row * width)));
}

template <class Layout>
ARCWELD_DEVICE void store_pack(const Pack& pack, const Output& output, std::byte* row, int column, int count) {
  __builtin_assume(__isGlobal(row));
  const DType dtype = Layout::dtype(output.dtype);
  void* first = const_cast<std::byte*>(element_at(row, dtype, column));
  if (Layout::is_vector(first, count)) return write_pack(pack, static_cast<uint4*>(first), 1, dtype);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if (i < count) gpu::store_float(first, dtype, i, pack[i]);
  }
}

// Starts a pack on its way to a slot in shared memory.
template <class Layout>
ARCWELD_DEVICE void stage_pack(const Rows& rows, const std::byte* row, int column, int count, uint4* slot, int step) {
  const DType dtype = Layout::dtype(rows.dtype);
  const int64_t stride = Layout::column_stride(rows);
  const std::byte* first = element_at(row, dtype, column * stride);
  if (stride != 1 || !Layout::is_vector(first, count)) {
    write_pack(gather_pack(first, dtype, stride, count), slot, step, dtype);
  } else if (dtype == DType::kFloat32) {
    // Through L1, since each copy takes half of a sector.
    asm volatile("cp.async.ca.shared.global [%0], [%2], 16; cp.async.ca.shared.global [%1], [%2 + 16], 16;" ::"r"(
                     gpu::shared_address(slot)),
                 "r"(gpu::shared_address(slot + step)), "l"(first)
                 : "memory");
  } else {
    gpu::copy_async_16(slot, first);
  }
}

// Turns a pack's values into their offsets from `pivot`. Columns past the row's end stay 0.
template <class Layout>
ARCWELD_DEVICE void subtract_pivot(Pack& pack, float pivot, int count) {
#pragma unroll
  for (float& value : pack.values) value -= pivot;
  if (Layout::is_whole(count)) return;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) pack[i] = i < count ? pack[i] : 0;
}

ARCWELD_DEVICE Pack plus(Pack a, const Pack& b) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) a[i] += b[i];
  return a;
}

ARCWELD_DEVICE float4 plus(const float4& a, const float4& b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

ARCWELD_DEVICE float sum_of(const Pack& pack) {
  return ((pack[0] + pack[1]) + (pack[2] + pack[3])) + ((pack[4] + pack[5]) + (pack[6] + pack[7]));
}

}  // namespace arcweld::norm
