// The instructions of the portable products: asynchronous copies, ldmatrix and mma.sync.
#pragma once

#include "cuda/floats.cuh"

namespace arcweld::gpu {

ARCWELD_DEVICE void copy_async_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

ARCWELD_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
ARCWELD_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8m + i gives the address of row i of matrix m.
template <bool kTranspose>
ARCWELD_DEVICE void load_matrices(uint32_t (&out)[4], const void* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#define ARCWELD_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums[16x8] += a[16x16] * b[16x8], across a warp.
template <class T>
ARCWELD_DEVICE void mma_16x8x16(float* sums, const uint32_t* a, const uint32_t* b) {
  if constexpr (kIsBFloat16<T>) {
    ARCWELD_MMA("bf16");
  } else {
    ARCWELD_MMA("f16");
  }
}

#undef ARCWELD_MMA

// sums[16x8] += a[16x8] * b[8x8], across a warp, of floats whose last 13 bits are ignored.
ARCWELD_DEVICE void mma_tf32_16x8x8(float& sum0, float& sum1, float& sum2, float& sum3, const uint32_t* a,
                                    const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum0), "+f"(sum1), "+f"(sum2), "+f"(sum3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace arcweld::gpu
