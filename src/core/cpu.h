// What CPU kernels are made of: threads, vector instructions and conversions.
#pragma once

#include <algorithm>
#include <functional>

#include "arcweld/context.h"
#include "core/rows.h"
#include "core/strided.h"

// Compiles a function for each width of x86 vector, and picks one when the library loads. Without `flatten`, what it
// calls might be compiled for the narrowest alone. Clang, which lints this code, refuses the two together.
#if defined(__x86_64__) && !defined(__clang__)
#define ARCWELD_VECTORIZED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define ARCWELD_VECTORIZED
#endif

namespace arcweld::cpu {

// Enough work to pay for handing it to a thread, and few enough floats to stay in its second-level cache.
inline constexpr int64_t kTaskElements = 1 << 15;

// Asks for the line that a stream through `address` will soon reach. The hardware's own prefetcher stops at each page.
ARCWELD_INLINE void prefetch_ahead(const void* address) {
  constexpr std::uintptr_t kBytesAhead = 4096;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may be past the tensor's end, where no pointer may go.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(address) + kBytesAhead), 0, 2);
}

int thread_count(const Context& context);

// Runs `task(index, thread)` for each index below `count`, with `thread` below `threads`.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t index, int thread)>& task);

// Runs `task(first, end)` for ranges that cover `count` items of `item_elements` each.
void parallel_ranges(int64_t count, int64_t item_elements, const Context& context,
                     const std::function<void(int64_t first, int64_t end)>& task);

// The start of a matrix of any float type.
using Plane = AnyStrided<2>;

inline bool has_float_rows(const Plane& plane) { return plane.dtype == DType::kFloat32 && plane.column_stride() == 1; }

inline Plane floats(const float* data, int64_t row_stride = 0) { return {data, DType::kFloat32, {row_stride, 1}}; }

// The one row that runs along a view's last axis from that element.
template <int kRank>
Plane line_of(const AnyStrided<kRank>& view, std::integral auto... indices) {
  return {view.address(indices...), view.dtype, {0, view.column_stride()}};
}

// Starts at the row `index`. Later rows follow it up to the end of the innermost leading dimension.
inline Plane plane_of(const Rows& rows, int64_t index) {
  return {static_cast<const std::byte*>(rows.data) + rows.offset(index) * size_of(rows.dtype),
          rows.dtype,
          {rows.strides[std::max(rows.rank - 1, 0)], rows.column_stride}};
}

// Rounds a matrix into another, which is apart from it or the same. Within one type, it moves the bits.
void convert(const Plane& from, const Plane& to, int64_t rows, int64_t columns);

// Widens one row of any float type into `out[0, rows.width)`.
void load_row(const Rows& rows, int64_t index, float* out);

// Rounds `count` values into a contiguous tensor of any float type, from its element `first` on.
void store_floats(const float* values, int64_t count, void* tensor, DType dtype, int64_t first);

}  // namespace arcweld::cpu
