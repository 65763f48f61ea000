// Hopper's kernel: a cluster holds a whole row, so that its gradient needs no second read.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "loss/kernels.cuh"

namespace arcweld::loss {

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

// A cluster owns one row, and each block one slice of it. Every block merges all the summaries, just as `close_rows`
// would, and the first stores the row's results. Loads stay in flight meanwhile because several blocks, of different
// rows, share a multiprocessor.
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    run_rows_in_clusters(const __grid_constant__ Forward<Objective> pass, const __grid_constant__ Slicing slicing) {
  using Summary = typename Objective::Fold::Summary;
  using Gradient = typename Objective::Gradient;
  __shared__ Mailbox<Summary> mailbox;
  __shared__ uint4 broadcast[sizeof(Gradient) / sizeof(uint4)];
  auto& shared_gradient = *reinterpret_cast<Gradient*>(broadcast);

  const int row = static_cast<int>(gpu::ptx::get_sreg_clusterid_x());
  const int rank = gpu::rank_in_cluster();
  const bool writes = rank == 0 && gpu::thread_index() == 0;
  Slice<Gradient::kHasTeacher> slice(pass.inputs, slicing, row, rank);
  mailbox.open(slicing.count);
  gpu::await_previous_kernel();

  const float row_weight = pass.weight();
  const auto opened = pass.objective.open(row);
  Summary summary;
  if (opened.is_live) {
    slice.stage(pass.objective.span.count);
    summary = slice.summarize(opened.fold);
  }
  mailbox.await_all_open();

  const int receivers = pass.gradient == nullptr ? 1 : slicing.count;
  if (gpu::warp_index() == 0) {
    if (opened.is_live) {
      if (gpu::lane_index() < receivers) mailbox.send(summary, rank, gpu::lane_index());
      if (rank >= receivers) return;
      summary = mailbox.receive(slicing.count);
      opened.fold.merge_lanes(summary, WarpLanes{});
    }
    if (gpu::lane_index() == 0) shared_gradient = pass.close(row, opened, summary, row_weight, writes);
  }
  if (pass.gradient == nullptr) return;
  __syncthreads();
  slice.write_gradient(Gradient(shared_gradient), pass.gradient);
}

}  // namespace arcweld::loss
