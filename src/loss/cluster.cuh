// Hopper's kernel: a cluster holds a whole row, so that its gradient needs no second read.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ptx_sm90.cuh"
#include "loss/slice.cuh"

namespace arcweld::loss {

// A `Copier` on TMA, in shared memory. Each round has a barrier, so a slice is summed while it lands.
class BulkCopier {
 public:
  // One thread calls this, ahead of the block's `Mailbox::open`.
  ARCWELD_DEVICE void init() {
    for (gpu::Barrier& barrier : landed_) barrier.init(1);
  }

  // A body starts no earlier than its slice, so a round's columns are all in that round's bytes or in earlier ones.
  ARCWELD_DEVICE void start(const Body& logits, const Body& teacher, int columns, int round_columns) {
    if (gpu::thread_index() > 0) return;
#pragma unroll 1
    for (int round = 0; round * round_columns < columns; ++round) {
      const auto copy = [&](const Body& body) {
        const int round_bytes = round_columns * body.element_bytes;
        const int at = round * round_bytes;
        const int bytes = min(round_bytes, body.bytes - at);
        if (bytes <= 0) return 0;
        gpu::ptx::cp_async_bulk(gpu::ptx::space_cluster, gpu::ptx::space_global, body.shared + at, body.global + at,
                                bytes, landed_[round].state());
        return bytes;
      };
      landed_[round].arrive_expecting(copy(logits) + copy(teacher));
    }
  }
  ARCWELD_DEVICE static void finish() { __syncthreads(); }
  ARCWELD_DEVICE void await(int round) { landed_[round].wait(0); }

 private:
  gpu::Barrier landed_[kMaxRounds];
};

// Where the blocks of a cluster leave their summaries for each other.
template <class Summary>
class Mailbox {
 public:
  // The whole cluster calls these two, in this order, before any of it sends.
  ARCWELD_DEVICE void open(int senders) {
    if (gpu::thread_index() == 0) {
      arrived_.init(1);
      arrived_.arrive_expecting(senders * sizeof(Summary));
      gpu::ptx::fence_mbarrier_init(gpu::ptx::sem_release, gpu::ptx::scope_cluster);
    }
    __syncwarp();
    gpu::ptx::barrier_cluster_arrive(gpu::ptx::sem_relaxed);
  }
  ARCWELD_DEVICE static void await_all_open() { gpu::ptx::barrier_cluster_wait(); }

  ARCWELD_DEVICE void send(const Summary& summary, int sender, int receiver) {
    const auto pieces = std::bit_cast<std::array<Piece, kPieces>>(summary);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) arrived_.deliver(receiver, &slots_[sender][i], pieces[i]);
  }

  // Gives each lane one sender's summary, or an empty one.
  ARCWELD_DEVICE Summary receive(int senders) {
    arrived_.wait(0);
    return gpu::lane_index() < senders ? *reinterpret_cast<const Summary*>(slots_[gpu::lane_index()]) : Summary{};
  }

 private:
  using Piece = uint4;
  static constexpr int kPieces = sizeof(Summary) / sizeof(Piece);

  Piece slots_[kMaxCluster][kPieces];
  gpu::Barrier arrived_;
};

// Holds a T in shared memory, where no constructor may run.
template <class T>
struct Room {
  alignas(T) std::byte bytes[sizeof(T)];

  ARCWELD_DEVICE T& operator*() { return *reinterpret_cast<T*>(bytes); }
};

// A cluster owns one row, and each block one slice of it. Every block merges all the summaries, just as `close_rows`
// would, and the first stores the row's results. Loads stay in flight meanwhile because several blocks, of different
// rows, share a multiprocessor.
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    run_rows_in_clusters(const __grid_constant__ Forward<Objective> pass, const __grid_constant__ Slicing slicing,
                         int prefetching_blocks) {
  using Summary = Objective::Fold::Summary;
  using Gradient = Objective::Gradient;
  using Sample = Objective::Sample;
  __shared__ BulkCopier copier;
  __shared__ Mailbox<Summary> mailbox;
  __shared__ Room<Sample> sample;
  __shared__ Room<Gradient> gradient;

  const int row = static_cast<int>(gpu::ptx::get_sreg_clusterid_x());
  const int rank = gpu::rank_in_cluster();
  const bool writes = rank == 0 && gpu::thread_index() == 0;
  Slice<Gradient::kHasTeacher> slice(pass.inputs, slicing, row, rank);
  if (gpu::thread_index() == 0) copier.init();
  mailbox.open(slicing.count);
  // The first blocks have to wait for the kernel ahead, which is often a small one that leaves memory idle.
  if (gpu::block_index() < prefetching_blocks && gpu::thread_index() == 0) slice.prefetch();
  gpu::await_previous_kernel();

  // Without a gradient, only the first block needs the whole row's summary.
  const int receivers = pass.gradient == nullptr ? 1 : slicing.count;
  const float row_weight = pass.weight();
  const auto opened = pass.objective.open(row);
  Summary summary;
  if (opened.is_live) {
    slice.stage(pass.objective.span.count, copier);
    // Behind the rows' traffic a load takes microseconds, so no thread may wait for this one before the row is summed.
    if (rank < receivers && gpu::thread_index() == 0) {
      pass.objective.fetch(row, *sample, [](float& field, const float* source) {
        __pipeline_memcpy_async(&field, source, sizeof(float));
      });
      __pipeline_commit();
    }
    summary = slice.summarize(opened.fold, copier);
  }
  mailbox.await_all_open();

  if (slice.is_first_warp()) {
    if (opened.is_live && slicing.count > 1) {
      if (gpu::lane_index() < receivers) mailbox.send(summary, rank, gpu::lane_index());
      if (rank >= receivers) return;
      summary = mailbox.receive(slicing.count);
      opened.fold.merge_lanes(summary, WarpLanes{});
    }
    if (gpu::lane_index() == 0) {
      __pipeline_wait_prior(0);
      *gradient = pass.close(row, opened, opened.is_live ? *sample : Sample{}, summary, row_weight, writes);
    }
  }
  if (pass.gradient == nullptr) return;
  __syncthreads();
  slice.write_gradient(Gradient(*gradient), pass.gradient);
}

}  // namespace arcweld::loss
