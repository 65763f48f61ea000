// wgmma with A in registers.
#pragma once

#include "cuda/wgmma.cuh"

namespace arcweld::gpu {

// clang-format off
#define ARCWELD_WGMMA_RS(cols, count, operands, predicate, transpose)                                      \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " predicate ", 0;\n"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32.bf16.bf16"                               \
               " {" ARCWELD_NAMES_##count "}, " operands ", p, 1, 1, " transpose "; }"                     \
               : ARCWELD_ACC_##count                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)),    \
                 "n"(int{kTransposeB}))
// clang-format on

// As `wgmma`, in bf16. `a` is laid out as for mma.sync, and is read until the product has been awaited.
template <bool kTransposeB, int kCount>
ARCWELD_DEVICE void wgmma_from_registers(float (&acc)[kCount], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  static_assert(kCount == 32 || kCount == 64);
  if constexpr (kCount == 32) ARCWELD_WGMMA_RS(64, 32, "{%32, %33, %34, %35}, %36", "%37", "%38");
  if constexpr (kCount == 64) ARCWELD_WGMMA_RS(128, 64, "{%64, %65, %66, %67}, %68", "%69", "%70");
}

#undef ARCWELD_WGMMA_RS

}  // namespace arcweld::gpu
