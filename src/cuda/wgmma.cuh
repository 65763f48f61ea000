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
ARCWELD_DEVICE void pin_registers(float (&acc)[kCount]) {
  // By index: after much inlining, the compiler no longer unrolls a range-for.
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// Inline assembly wants every register spelled out, and numbers its inputs after them.
#define ARCWELD_FOUR(i) "+f"(acc[i]), "+f"(acc[(i) + 1]), "+f"(acc[(i) + 2]), "+f"(acc[(i) + 3])
#define ARCWELD_SIXTEEN(i) ARCWELD_FOUR(i), ARCWELD_FOUR((i) + 4), ARCWELD_FOUR((i) + 8), ARCWELD_FOUR((i) + 12)
#define ARCWELD_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ARCWELD_NAMES_32 \
  ARCWELD_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ARCWELD_NAMES_48 \
  ARCWELD_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define ARCWELD_NAMES_64 \
  ARCWELD_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ARCWELD_NAMES_80 \
  ARCWELD_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define ARCWELD_NAMES_96 \
  ARCWELD_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ARCWELD_NAMES_112 \
  ARCWELD_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define ARCWELD_NAMES_128 \
  ARCWELD_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ARCWELD_ACC_16 ARCWELD_SIXTEEN(0)
#define ARCWELD_ACC_32 ARCWELD_ACC_16, ARCWELD_SIXTEEN(16)
#define ARCWELD_ACC_48 ARCWELD_ACC_32, ARCWELD_SIXTEEN(32)
#define ARCWELD_ACC_64 ARCWELD_ACC_48, ARCWELD_SIXTEEN(48)
#define ARCWELD_ACC_80 ARCWELD_ACC_64, ARCWELD_SIXTEEN(64)
#define ARCWELD_ACC_96 ARCWELD_ACC_80, ARCWELD_SIXTEEN(80)
#define ARCWELD_ACC_112 ARCWELD_ACC_96, ARCWELD_SIXTEEN(96)
#define ARCWELD_ACC_128 ARCWELD_ACC_112, ARCWELD_SIXTEEN(112)

// clang-format off
#define ARCWELD_WGMMA_OF(type, cols, count, operands, predicate, transposes)                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " predicate ", 0;\n"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." type "." type                          \
               " {" ARCWELD_NAMES_##count "}, " operands ", p, 1, 1, " transposes "; }"                    \
               : ARCWELD_ACC_##count                                                                      \
               : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
#define ARCWELD_WGMMA(cols, ...)                                                                           \
  if constexpr (2 * kCount == (cols) && kIsBFloat16<T>) ARCWELD_WGMMA_OF("bf16", cols, __VA_ARGS__);       \
  if constexpr (2 * kCount == (cols) && !kIsBFloat16<T>) ARCWELD_WGMMA_OF("f16", cols, __VA_ARGS__)
// clang-format on

// acc[64 x N] = a[64 x 16] * b[16 x N], plus acc if `accumulate`, across a warpgroup. Each thread holds N / 2 sums.
// An operand is "transposed" when it is MN-major.
template <Float16Bit T, bool kTransposeA, bool kTransposeB, int kCount>
ARCWELD_DEVICE void wgmma(float (&acc)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kCount % 16 == 0 && kCount <= 128);
  ARCWELD_WGMMA(32, 16, "%16, %17", "%18", "%19, %20");
  ARCWELD_WGMMA(64, 32, "%32, %33", "%34", "%35, %36");
  ARCWELD_WGMMA(96, 48, "%48, %49", "%50", "%51, %52");
  ARCWELD_WGMMA(128, 64, "%64, %65", "%66", "%67, %68");
  ARCWELD_WGMMA(160, 80, "%80, %81", "%82", "%83, %84");
  ARCWELD_WGMMA(192, 96, "%96, %97", "%98", "%99, %100");
  ARCWELD_WGMMA(224, 112, "%112, %113", "%114", "%115, %116");
  ARCWELD_WGMMA(256, 128, "%128, %129", "%130", "%131, %132");
}

}  // namespace arcweld::gpu
