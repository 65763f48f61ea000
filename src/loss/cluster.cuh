// Hopper's kernel: a cluster holds a whole row, so that its gradient needs no second read.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "loss/slice.cuh"

namespace arcweld::loss {

// Brings in a slice's bodies by TMA. Each round has a barrier, so a slice is summed while it lands.
class BulkCopier {
 public:
  // One thread calls these two.
  ARCWELD_DEVICE void init() {
    for (gpu::Barrier& barrier : landed_) barrier.init(1);
  }

  // A body starts no earlier than its slice, so a round's columns are all in that round's bytes or in earlier ones.
  template <bool kHasTeacher>
  ARCWELD_DEVICE void start(const Slice<kHasTeacher>& slice) {
#pragma unroll 1
    for (int round = 0; round * slice.round_columns() < slice.staged_columns(); ++round) {
      const auto copy = [&](const Body& body) {
        const int round_bytes = slice.round_columns() * body.element_bytes;
        const int at = round * round_bytes;
        const int bytes = min(round_bytes, body.bytes - at);
        if (bytes <= 0) return 0;
        gpu::ptx::cp_async_bulk(gpu::ptx::space_cluster, gpu::ptx::space_global, body.shared + at, body.global + at,
                                bytes, landed_[round].state());
        return bytes;
      };
      landed_[round].arrive_expecting(copy(slice.logits_body()) + copy(slice.teacher_body()));
    }
  }

  ARCWELD_DEVICE void await(int round) { landed_[round].wait(0); }

 private:
  gpu::Barrier landed_[kMaxRounds];
};

// Where the blocks of a cluster leave their summaries for each other.
template <class Summary>
class Mailbox {
 public:
  // One thread calls this. No block may send before the cluster's next barrier.
  ARCWELD_DEVICE void init(int senders) {
    arrived_.init(1);
    arrived_.arrive_expecting(senders * sizeof(Summary));
    gpu::ptx::fence_mbarrier_init(gpu::ptx::sem_release, gpu::ptx::scope_cluster);
  }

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

// One block's part of a row. Its last warp leads: it does all that a row needs once, beside the workers, who own the
// slice's columns. The two meet three times: when the slice is on its way, when it is summed, and for the gradient.
template <class Objective>
class RowPart {
 public:
  using Summary = Objective::Fold::Summary;
  using Gradient = Objective::Gradient;

  struct Shared {
    BulkCopier copier;
    WarpSummaries<Summary> of_warps;
    Mailbox<Summary> mailbox;
    alignas(Gradient) std::byte gradient[sizeof(Gradient)];  // No constructor may run in shared memory.
  };

  ARCWELD_DEVICE RowPart(const Forward<Objective>& pass, const Slicing& slicing, Shared& shared)
      : pass_(pass), slicing_(slicing), shared_(shared) {}

  ARCWELD_DEVICE void lead(bool prefetches) const {
    const softmax::LiveRows& live = pass_.reducer.live;
    if (prefetches && gpu::elect_one()) own_slice().prefetch();
    __syncwarp();
    gpu::await_previous_kernel();

    const uint64_t flag = live.load(row_);
    const auto slice = own_slice();
    if (gpu::elect_one()) {
      shared_.copier.init();
      shared_.mailbox.init(slicing_.count);
    }
    __syncwarp();
    gpu::ptx::barrier_cluster_arrive(gpu::ptx::sem_relaxed);
    const bool is_read = live.is_live(flag);
    if (is_read && gpu::elect_one()) shared_.copier.start(slice);
    __syncwarp();
    gpu::block_sync();

    // Behind the rows' traffic a load can take microseconds, so these are made while the workers sum.
    const auto sample = rank_ < receivers() ? pass_.sample(row_) : typename Objective::Sample{};
    const float weight = pass_.weight();
    const auto opened = pass_.objective.open(row_);
    gpu::ptx::barrier_cluster_wait();
    gpu::block_sync();

    Summary summary;
    if (is_read) summary = share(opened.fold, shared_.of_warps.merge(opened.fold, slicing_));
    if (rank_ >= receivers()) return;
    if (gpu::elect_one()) gradient() = pass_.close(row_, opened, sample, summary, weight, rank_ == 0);
    __syncwarp();
    if (pass_.gradient != nullptr) gpu::block_sync();
  }

  ARCWELD_DEVICE void work() const {
    gpu::ptx::barrier_cluster_arrive(gpu::ptx::sem_relaxed);
    gpu::await_previous_kernel();

    const uint64_t flag = pass_.reducer.live.load(row_);
    const auto slice = own_slice();
    const auto fold = pass_.objective.open(row_).fold;
    const bool is_read = pass_.reducer.live.is_live(flag);
    if (is_read) slice.copy_ends();
    __syncwarp();
    gpu::block_sync();

    if (is_read) shared_.of_warps.leave(slice.summarize(fold, [&](int round) { shared_.copier.await(round); }));
    __syncwarp();
    gpu::ptx::barrier_cluster_wait();
    gpu::block_sync();

    if (pass_.gradient == nullptr) return;
    gpu::block_sync();
    slice.write_gradient(Gradient(gradient()), pass_.gradient);
  }

 private:
  ARCWELD_DEVICE Slice<Gradient::kHasTeacher> own_slice() const {
    return {pass_.inputs, slicing_, row_, rank_, pass_.objective.span.count};
  }

  ARCWELD_DEVICE Gradient& gradient() const { return *reinterpret_cast<Gradient*>(shared_.gradient); }

  // The blocks that need the whole row's summary. Without a gradient that is only the first, which stores the results.
  ARCWELD_DEVICE int receivers() const { return pass_.gradient == nullptr ? 1 : slicing_.count; }

  // Gives a receiver the merger of all the slices' summaries, just as `close_rows` would.
  ARCWELD_DEVICE Summary share(const Objective::Fold& fold, Summary summary) const {
    if (slicing_.count == 1) return summary;  // st.async needs a cluster of two.
    if (gpu::lane_index() < receivers()) shared_.mailbox.send(summary, rank_, gpu::lane_index());
    if (rank_ >= receivers()) return summary;
    summary = shared_.mailbox.receive(slicing_.count);
    fold.merge_lanes(summary, WarpLanes{});
    return summary;
  }

  const Forward<Objective>& pass_;
  const Slicing& slicing_;
  Shared& shared_;
  int row_ = static_cast<int>(gpu::ptx::get_sreg_clusterid_x());
  int rank_ = gpu::rank_in_cluster();
};

// A cluster owns one row, and each block one slice of it. Several blocks, of different rows, share a multiprocessor.
template <class Objective>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    run_rows_in_clusters(const __grid_constant__ Forward<Objective> pass, const __grid_constant__ Slicing slicing,
                         int prefetching_blocks) {
  __shared__ typename RowPart<Objective>::Shared shared;
  const RowPart<Objective> part(pass, slicing, shared);
  if (gpu::uniform_warp_index() * kWarpSize == slicing.threads) {
    part.lead(gpu::block_index() < prefetching_blocks);
  } else {
    part.work();
  }
}

}  // namespace arcweld::loss
