// Hopper's asynchronous warpgroup product.
#pragma once

#include "cuda/floats.cuh"

namespace arcweld::gpu {

// Describes to wgmma a 16-bit operand in shared memory, as TMA's 128-byte swizzle lays it out: rows of 64 elements, in
// atoms of 8 rows. `panel_bytes` is the distance from one 64 elements to the next along the contiguous dimension.
ARCWELD_DEVICE uint64_t describe_operand(uint32_t address, uint32_t panel_bytes) {
  constexpr uint64_t kAtomBytes = 1024;
  constexpr uint64_t kSwizzle128 = 1;
  constexpr uint32_t kAddressMask = 0x3FFFF;
  return (address & kAddressMask) / 16 | uint64_t{panel_bytes / 16} << 16U | kAtomBytes / 16 << 32U |
         kSwizzle128 << 62U;
}

ARCWELD_DEVICE uint64_t advance_operand(uint64_t descriptor, uint32_t bytes) { return descriptor + bytes / 16; }

// Orders earlier uses of the accumulators before the wgmmas that follow.
ARCWELD_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ARCWELD_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but this warp's last `kPending` committed groups are done.
template <int kPending>
ARCWELD_DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler doesn't know that wgmma's results arrive late. This keeps it from moving their uses above a wait.
template <int kCount>
ARCWELD_DEVICE void pin_registers(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define ARCWELD_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define ARCWELD_SUMS_16(i) ARCWELD_SUMS_4(i), ARCWELD_SUMS_4((i) + 4), ARCWELD_SUMS_4((i) + 8), ARCWELD_SUMS_4((i) + 12)
#define ARCWELD_SUMS_32(i) ARCWELD_SUMS_16(i), ARCWELD_SUMS_16((i) + 16)
#define ARCWELD_OPERANDS_0_TO_95                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ARCWELD_OPERANDS_96_TO_127                                                               \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ARCWELD_INPUTS "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(int{kTransposeA}), "n"(int{kTransposeB})

// clang-format off
#define ARCWELD_WGMMA_192(type)                                                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %98, 0;\n"                                                  \
               "wgmma.mma_async.sync.aligned.m64n192k16.f32." type "." type                                \
               " {" ARCWELD_OPERANDS_0_TO_95 "}, %96, %97, p, 1, 1, %99, %100; }"                          \
               : ARCWELD_SUMS_32(0), ARCWELD_SUMS_32(32), ARCWELD_SUMS_32(64)                              \
               : ARCWELD_INPUTS)
#define ARCWELD_WGMMA_256(type)                                                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0;\n"                                                 \
               "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type                                \
               " {" ARCWELD_OPERANDS_0_TO_95 ", " ARCWELD_OPERANDS_96_TO_127 "},"                          \
               " %128, %129, p, 1, 1, %131, %132; }"                                                       \
               : ARCWELD_SUMS_32(0), ARCWELD_SUMS_32(32), ARCWELD_SUMS_32(64), ARCWELD_SUMS_32(96)         \
               : ARCWELD_INPUTS)
// clang-format on

// sums[64 x N] = a[64 x 16] * b[16 x N], plus sums if `accumulate`, across a warpgroup. Each thread holds N / 2 sums.
// An operand is "transposed" when its contiguous dimension is not the summed one.
template <class T, bool kTransposeA, bool kTransposeB, int kCount>
ARCWELD_DEVICE void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kCount == 96 || kCount == 128);
  if constexpr (kCount == 96 && kIsBFloat16<T>) {
    ARCWELD_WGMMA_192("bf16");
  } else if constexpr (kCount == 96) {
    ARCWELD_WGMMA_192("f16");
  } else if constexpr (kIsBFloat16<T>) {
    ARCWELD_WGMMA_256("bf16");
  } else {
    ARCWELD_WGMMA_256("f16");
  }
}

}  // namespace arcweld::gpu
