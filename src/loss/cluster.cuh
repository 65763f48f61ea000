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
  template <class Slice>
  ARCWELD_DEVICE void start(const Slice& slice) {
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
template <class Objective, Form kForm, bool kIsBf16>
class RowPart {
 public:
  using Fold = Objective::Fold;
  using Summary = Fold::Summary;
  using Gradient = Objective::Gradient;

  struct Shared {
    BulkCopier copier;
    WarpSummaries<Summary> of_warps;
    Mailbox<Summary> mailbox;
    alignas(Gradient) std::byte gradient[sizeof(Gradient)];  // No constructor may run in shared memory.
  };

  ARCWELD_DEVICE RowPart(const Forward<Objective>& pass, const Slicing& slicing, Shared& shared)
      : pass_(pass), slicing_(slicing), shared_(shared) {}

  // The leader and the workers share as much of their code as they can, to leave room in the instruction cache.
  ARCWELD_DEVICE void run(bool prefetches) const {
    const bool leads = gpu::uniform_warp_index() * kWarpSize == slicing_.threads;
    const OwnSlice slice(pass_.inputs, slicing_, row_, rank_, pass_.objective.span.count);
    if (leads) {
      if (gpu::elect_one()) {
        if (prefetches) slice.prefetch();
        shared_.copier.init();
        shared_.mailbox.init(slicing_.count);
      }
      __syncwarp();
    }
    gpu::ptx::barrier_cluster_arrive(gpu::ptx::sem_relaxed);
    gpu::await_previous_kernel();

    const bool is_read = pass_.reducer.live[row_];
    if (is_read && !leads) slice.copy_ends();
    if (is_read && leads && gpu::elect_one()) shared_.copier.start(slice);
    __syncwarp();
    auto opened = pass_.objective.open(row_);
    opened.fold.template narrow<kForm>();
    gpu::block_sync();
    leads ? lead(opened, is_read) : work(slice, opened.fold, is_read);
  }

 private:
  using OwnSlice = Slice<Gradient::kHasTeacher, kForm, kIsBf16>;

  ARCWELD_DEVICE void lead(const OpenRow<Fold>& opened, bool is_read) const {
    // Behind the rows' traffic a load can take microseconds, so these are made while the workers sum.
    const auto sample = rank_ < receivers() ? pass_.sample(row_) : typename Objective::Sample{};
    const float weight = pass_.weight();
    gpu::ptx::barrier_cluster_wait();
    gpu::block_sync();

    Summary summary;
    if (is_read) summary = merge_row(opened.fold);
    if (rank_ >= receivers()) return;
    if (gpu::elect_one()) gradient() = pass_.close(row_, opened, sample, summary, weight, rank_ == 0);
    __syncwarp();
    if (pass_.gradient != nullptr) gpu::block_sync();
  }

  ARCWELD_DEVICE void work(const OwnSlice& slice, const Fold& fold, bool is_read) const {
    if (is_read) shared_.of_warps.leave(slice.summarize(fold, [&](int round) { shared_.copier.await(round); }));
    __syncwarp();
    gpu::ptx::barrier_cluster_wait();
    gpu::block_sync();

    if (pass_.gradient == nullptr) return;
    gpu::block_sync();
    Gradient own = gradient();
    own.template narrow<kForm>();
    slice.write_gradient(own, pass_.gradient);
  }

  ARCWELD_DEVICE Gradient& gradient() const { return *reinterpret_cast<Gradient*>(shared_.gradient); }

  // The blocks that need the whole row's summary. Without a gradient that is only the first, which stores the results.
  ARCWELD_DEVICE int receivers() const { return pass_.gradient == nullptr ? 1 : slicing_.count; }

  // Merges the warps' summaries, and then for a receiver all the slices', just as `close_rows` would.
  ARCWELD_DEVICE Summary merge_row(const Fold& fold) const {
    Summary summary = shared_.of_warps.take(slicing_);
#pragma unroll 1
    for (bool is_whole = slicing_.count == 1;; is_whole = true) {  // st.async needs a cluster of two.
      fold.merge_lanes(summary, WarpLanes{});
      if (is_whole) return summary;
      if (gpu::lane_index() < receivers()) shared_.mailbox.send(summary, rank_, gpu::lane_index());
      if (rank_ >= receivers()) return summary;
      summary = shared_.mailbox.receive(slicing_.count);
    }
  }

  const Forward<Objective>& pass_;
  const Slicing& slicing_;
  Shared& shared_;
  int row_ = static_cast<int>(gpu::ptx::get_sreg_clusterid_x());
  int rank_ = gpu::rank_in_cluster();
};

// A cluster owns one row, and each block one slice of it. Several blocks, of different rows, share a multiprocessor.
template <class Objective, Form kForm, bool kIsBf16>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    run_rows_in_clusters(const __grid_constant__ Forward<Objective> pass, const __grid_constant__ Slicing slicing,
                         int prefetching_blocks) {
  __shared__ typename RowPart<Objective, kForm, kIsBf16>::Shared shared;
  RowPart<Objective, kForm, kIsBf16>(pass, slicing, shared).run(gpu::block_index() < prefetching_blocks);
}

}  // namespace arcweld::loss
