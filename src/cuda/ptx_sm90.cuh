// Hopper's instructions, wgmma apart: barriers, TMA, clusters and register budgets.
#pragma once

#include <cuda.h>
#include <cuda/ptx>

#include "cuda/thread.cuh"

namespace arcweld::gpu {

namespace ptx = ::cuda::ptx;

ARCWELD_DEVICE int rank_in_cluster() { return static_cast<int>(ptx::get_sreg_cluster_ctarank()); }

// The same place in the shared memory of block `rank` of the cluster.
ARCWELD_DEVICE uint32_t twin_address(const void* shared, int rank) {
  uint32_t twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(shared_address(shared)), "r"(rank));
  return twin;
}

// A barrier in shared memory that counts arrivals and TMA's bytes. It completes in phases, told apart by parity.
class Barrier {
 public:
  ARCWELD_DEVICE void init(uint32_t arrivals) { ptx::mbarrier_init(&state_, arrivals); }

  // On a new barrier, parity 1 passes at once.
  ARCWELD_DEVICE void wait(uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  ARCWELD_DEVICE void arrive() { ptx::mbarrier_arrive(&state_); }

  ARCWELD_DEVICE void arrive_expecting(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_, bytes);
  }

  // Arrives once all of this thread's `copy_async_or_zero`s so far have landed.
  ARCWELD_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster. It publishes no writes to that block: a release at
  // the cluster's scope, which is what cuda::ptx offers, would cost a memory fence.
  ARCWELD_DEVICE void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin_address(&state_, rank)) : "memory");
  }

  // Writes `value` to the twin of `mailbox` in block `rank`, and counts as one arrival there once it has landed.
  ARCWELD_DEVICE void send(int rank, const int* mailbox, int value) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 4;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%1], %2, [%0];" ::"r"(
            twin_address(&state_, rank)),
        "r"(twin_address(mailbox, rank)), "r"(value)
        : "memory");
  }

  // Writes `value` to the twin of `mailbox` in block `rank`, as 16 of the bytes that the barrier there expects.
  ARCWELD_DEVICE void deliver(int rank, const uint4* mailbox, uint4 value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2, %3, %4, %5}, [%0];" ::"r"(
            twin_address(&state_, rank)),
        "r"(twin_address(mailbox, rank)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
        : "memory");
  }

  ARCWELD_DEVICE uint64_t* state() { return &state_; }

 private:
  uint64_t state_;
};

// Once every thread of the cluster has called this, all of them may use any block's new barriers.
ARCWELD_DEVICE void publish_barriers_to_cluster() {
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();
}

// Hardware barrier `id`, between `kThreads` threads of which some only arrive. __syncthreads() uses id 0.
template <int kThreads>
ARCWELD_DEVICE void named_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
ARCWELD_DEVICE void named_sync(int id) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// True in one lane of the warp, the same each time.
ARCWELD_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
ARCWELD_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ARCWELD_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

ARCWELD_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box starts in a map, with the contiguous dimension first.
template <int kRank>
struct GlobalBox {
  const CUtensorMap* map;
  std::int32_t corner[kRank];
};

// What lies outside the map's bounds arrives as zeros, and counts towards the bytes.
template <int kRank>
ARCWELD_DEVICE void tma_load(void* shared, const GlobalBox<kRank>& box, Barrier& landed) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, box.map, box.corner, landed.state());
}

// The same, to the same address and barrier in each of a cluster's `kBlocks` blocks.
template <int kBlocks, int kRank>
ARCWELD_DEVICE void tma_multicast(void* shared, const GlobalBox<kRank>& box, Barrier& landed) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, box.map, box.corner, landed.state(),
                            static_cast<std::uint16_t>((1U << kBlocks) - 1));
}

// 16 bytes, by a thread and not by TMA. L2 fetches the 256 around them.
ARCWELD_DEVICE void copy_async_or_zero(uint32_t shared, const void* global, bool copies) {
  asm volatile(
      "{ .reg .pred zeroes; setp.eq.u32 zeroes, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeroes; }" ::
          "r"(shared),
      "l"(global), "r"(static_cast<uint32_t>(copies))
      : "memory");
}

// Every thread that wrote a box calls this before they synchronise and one of them calls `tma_store`.
ARCWELD_DEVICE void publish_shared_to_tma() { ptx::fence_proxy_async(ptx::space_shared); }

// Leaves out what lies outside the map's bounds, but writes a row in whole units of 16 bytes.
template <int kRank>
ARCWELD_DEVICE void tma_store(const GlobalBox<kRank>& box, const void* shared) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, box.map, box.corner, shared);
  ptx::cp_async_bulk_commit_group();
}

// Waits until all but this thread's last `kPending` stores have read their shared memory.
template <int kPending>
ARCWELD_DEVICE void await_tma_store_reads() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<kPending>{});
}

// Stores four 8x8 matrices of 16-bit elements. Lane 8m + i gives the address of row i of matrix m, or of its transpose.
template <bool kTranspose>
ARCWELD_DEVICE void store_matrices(void* row, const uint32_t (&in)[4]) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
                 : "memory");
  }
}

}  // namespace arcweld::gpu
