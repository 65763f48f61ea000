// The threads that share a row, and how they add up its sums.
#pragma once

#include <bit>

#include "core/divisor.h"
#include "cuda/ptx_sm90.cuh"
#include "cuda/reduce.cuh"
#include "layer/norm_math.h"
#include "layer/norm_packs.cuh"

namespace arcweld::norm {

inline constexpr int kMaxThreads = 512;
inline constexpr int kMaxCluster = 8;

// A row is cut into slices, and a team of one block's threads owns a slice. The team's members take its packs in turn.
struct Cut {
  Divisor slices;
  Divisor members;  // A power of two within a warp, or whole warps.
  int packs;        // Of each member.
  int teams;        // In a block. One, if there are several slices.

  int threads = teams * members.value();
  int column_step = members.value() * kPackSize;
  int slice_columns = packs * column_step;
};

// How the slices of a row exchange sums when they aren't a cluster. The kernel is launched once for each exchange, and
// then once more: each launch repeats the row up to its own exchange, and leaves that one's terms here for the next.
struct Relay {
  Sums* terms = nullptr;  // [rows, kMaxExchanges, slices]
  int launch = 0;

  static constexpr int kMaxExchanges = 2;
};

// Which of the `Sums` an exchange carries.
enum Fields : std::uint8_t { kD = 1, kDD = 2, kG = 4, kGD = 8 };

class Team {
 public:
  // Exchanges take the two halves in turn, so that one barrier for each is enough.
  struct Shared {
    Sums of_warps[2][kMaxThreads / gpu::kWarpSize];
    Sums of_slices[2][kMaxCluster];
    gpu::Barrier delivered[2];
  };

  // The whole block, or cluster, constructs its teams together.
  ARCWELD_DEVICE Team(const Cut& cut, const Relay& relay)
      : cut_(cut),
        relay_(relay),
        index_(gpu::computed_here(cut.members.divide(threadIdx.x))),
        first_column_(gpu::computed_here(slice() * cut.slice_columns + member() * kPackSize)) {
#if __CUDA_ARCH__ >= 900
    if (cut.slices.value() == 1 || relay.terms != nullptr) return;
    // Under a mere test of the thread's index, synccheck would count a barrier for every thread.
    if (gpu::warp_index() == 0 && gpu::elect_one()) {
      for (gpu::Barrier& barrier : shared().delivered) barrier.init(1);
    }
    __syncthreads();
    gpu::publish_barriers_to_cluster();
#endif
  }

  [[nodiscard]] ARCWELD_DEVICE int index() const { return index_; }
  [[nodiscard]] ARCWELD_DEVICE int slice() const { return cut_.slices.remainder(blockIdx.x); }
  [[nodiscard]] ARCWELD_DEVICE int member() const { return gpu::thread_index() - index_ * cut_.members.value(); }
  // The blocks that share rows are one group.
  [[nodiscard]] ARCWELD_DEVICE int group() const { return cut_.slices.divide(blockIdx.x); }
  [[nodiscard]] ARCWELD_DEVICE int first_column() const { return first_column_; }

  // Asks L2 for the team's slice of a row. That is allowed while the kernel ahead still runs.
  ARCWELD_DEVICE void prefetch(const Rows& rows, int64_t row) const {
    if (member() > 0 || rows.data == nullptr || row >= rows.count || rows.column_stride != 1) return;
    const std::byte* first = element_at(rows.data, rows.dtype, rows.offset(row) + first_column());
    const int packs = min(cut_.slice_columns, static_cast<int>(rows.width) - first_column()) / kPackSize;
    if (packs > 0 && General::is_vector(first, kPackSize)) gpu::prefetch_to_l2(first, packs * pieces_of(rows) * 16);
  }

  // Turns each member's sums into the whole row's, in the row's exchange number `exchange`. The whole block calls this.
  // False if the row ends here for this launch.
  template <unsigned kFields>
  [[nodiscard]] ARCWELD_DEVICE bool add_up(Sums& sums, int64_t row, int exchange) {
    const int members = cut_.members.value();
    if (members < gpu::kWarpSize) {
      add_lanes<kFields>(sums, members);
      return true;
    }
    add_lanes<kFields>(sums, gpu::kWarpSize);
    if (members == gpu::kWarpSize) return true;
    const uint32_t turn = turns_++;
    add_warps<kFields>(sums, shared().of_warps[turn % 2], members / gpu::kWarpSize);
    const int slices = cut_.slices.value();
    if (slices == 1) return true;
    if (relay_.terms == nullptr) {
      sums = total<kFields>(exchange_in_cluster(sums, turn), slices);
      return true;
    }
    Sums* terms = relay_.terms + (row * Relay::kMaxExchanges + exchange) * slices;
    if (exchange == relay_.launch) {
      if (gpu::thread_index() == 0) terms[slice()] = sums;
      return false;
    }
    sums = total<kFields>(terms, slices);
    return true;
  }

  // Whether a second exchange must follow, given this team's `better_pivot`. All that share a warp or a barrier go
  // along. Those with a pivot of 0 get the same sums again, so a row's bits don't depend on its neighbours.
  [[nodiscard]] ARCWELD_DEVICE bool must_repeat(float pivot) const {
    const int vote = pivot != 0 ? 1 : 0;
    if (cut_.members.value() <= gpu::kWarpSize) return __any_sync(gpu::kAllLanes, vote) != 0;
    if (cut_.teams > 1) return __syncthreads_or(vote) != 0;
    return pivot != 0 || relay_.terms != nullptr;
  }

 private:
  ARCWELD_DEVICE static Shared& shared() {
    __shared__ alignas(Shared) std::byte bytes[sizeof(Shared)];
    return *reinterpret_cast<Shared*>(bytes);
  }

  template <unsigned kFields, class Term>
  ARCWELD_DEVICE static void add(Sums& sums, const Term& term) {
    if constexpr ((kFields & kD) != 0) sums.d += term(&Sums::d);
    if constexpr ((kFields & kDD) != 0) sums.dd += term(&Sums::dd);
    if constexpr ((kFields & kG) != 0) sums.g += term(&Sums::g);
    if constexpr ((kFields & kGD) != 0) sums.gd += term(&Sums::gd);
  }

  template <unsigned kFields>
  ARCWELD_DEVICE static void add_lanes(Sums& sums, int lanes) {
    gpu::butterfly_outwards(lanes,
                            [&](gpu::Peer peer) { add<kFields>(sums, [&](auto field) { return peer(sums.*field); }); });
  }

  template <unsigned kFields>
  ARCWELD_DEVICE void add_warps(Sums& sums, Sums* of_warps, int warps) const {
    constexpr int kMaxWarps = kMaxThreads / gpu::kWarpSize;
    if (gpu::lane_index() == 0) of_warps[gpu::warp_index()] = sums;
    __syncthreads();
    const int warp = gpu::lane_index() % kMaxWarps;
    sums = warp < warps ? of_warps[index_ * warps + warp] : Sums{};
    add_lanes<kFields>(sums, kMaxWarps);
  }

  template <unsigned kFields>
  ARCWELD_DEVICE static Sums total(const Sums* terms, int count) {
    Sums sums;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Sums term = terms[i];
      add<kFields>(sums, [&](auto field) { return term.*field; });
    }
    return sums;
  }

  // A half is free again by the turn after next: no block sends that before it has heard from all in the next turn, and
  // they send that after a barrier which follows their reads.
  ARCWELD_DEVICE const Sums* exchange_in_cluster([[maybe_unused]] const Sums& own, uint32_t turn) const {
    const Sums* of_slices = shared().of_slices[turn % 2];
#if __CUDA_ARCH__ >= 900
    gpu::Barrier& delivered = shared().delivered[turn % 2];
    const int slices = cut_.slices.value();
    if (gpu::thread_index() == 0) delivered.arrive_expecting(slices * sizeof(Sums));
    if (gpu::thread_index() < slices) {
      delivered.deliver(gpu::thread_index(), reinterpret_cast<const uint4*>(of_slices + slice()),
                        std::bit_cast<uint4>(own));
    }
    delivered.wait(turn / 2 % 2);
#endif
    return of_slices;
  }

  const Cut& cut_;
  const Relay& relay_;
  int index_;
  int first_column_;
  uint32_t turns_ = 0;
};

}  // namespace arcweld::norm
