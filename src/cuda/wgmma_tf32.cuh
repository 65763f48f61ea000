// Hopper's asynchronous warpgroup product, of floats whose last 13 bits are ignored.
#pragma once

#include "cuda/wgmma.cuh"

namespace arcweld::gpu {

// acc[64 x 128] = a[64 x 8] * b[8 x 128], plus acc if `accumulate`. Each warp holds its 16 rows of `a` as for
// mma.sync. `b` is K-major.
ARCWELD_DEVICE void wgmma_tf32(float (&acc)[64], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32"
      " {" ARCWELD_NAMES_64 "}, {%64, %65, %66, %67}, %68, p, 1, 1; }"
      : ARCWELD_ACC_64
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)));
}

// Keeps the compiler from computing an `a` after `wgmma_begin`, which must order it too.
ARCWELD_DEVICE void pin_registers(uint32_t (&a)[4]) {
#pragma unroll
  for (uint32_t& bits : a) asm volatile("" : "+r"(bits)::"memory");
}

}  // namespace arcweld::gpu
