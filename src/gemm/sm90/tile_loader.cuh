// Fills a shared tile by TMA.
#pragma once

#include "gemm/sm90/maps.cuh"
#include "gemm/sm90/shared_tile.cuh"

namespace arcweld::gemm::sm90 {

// Each of `kClusterSize` blocks loads a share of the tile, in boxes, and multicasts it to all.
template <class Shared, int kClusterSize, int kMostPerBox = Shared::kSizeMN / kClusterSize>
struct TileLoader {
  static constexpr bool kIsMNMajor = Shared::kIsMNMajor;
  static constexpr int kSizeMN = Shared::kSizeMN;
  static constexpr int kPerBox = kIsMNMajor ? gpu::kBoxCols : kMostPerBox;  // Indices of M or N.
  static_assert(kSizeMN % kPerBox == 0 && kPerBox % 8 == 0);
  static constexpr bool kHasEqualShares = kSizeMN % (kClusterSize * kPerBox) == 0;

  template <class Operand>
  static Mapped<Operand> map(const Operand& operand) {
    return Mapped<Operand>::of(operand, kIsMNMajor ? Shared::Step::kK : kPerBox);
  }

  // To the tile's indices from `first` on.
  template <int kRank>
  ARCWELD_DEVICE static void load_box(Shared& shared, int first, const gpu::GlobalBox<kRank>& box,
                                      gpu::Barrier& landed) {
    if constexpr (kClusterSize == 1) {
      gpu::tma_load(shared.at(first), box, landed);
    } else {
      gpu::tma_multicast<kClusterSize>(shared.at(first), box, landed);
    }
  }

  // Loads block `rank`'s share of `count` indices from `mn` on, which fill whole boxes.
  template <class Operand>
  ARCWELD_DEVICE static void load(Shared& shared, const Mapped<Operand>& operand, const Group& group, int mn, int count,
                                  int k, int rank, gpu::Barrier& landed) {
    const int share = round_up(count / kClusterSize, kPerBox);
#pragma unroll
    for (int offset = 0; offset < kSizeMN / kClusterSize; offset += kPerBox) {
      const int first = rank * share + offset;
      if ((count < kSizeMN || !kHasEqualShares) && (offset >= share || first >= count)) break;
      load_box(shared, first, box_at<kIsMNMajor>(operand, group, mn + first, k), landed);
    }
  }

  // Loads every share, for this block only.
  template <class Operand>
  ARCWELD_DEVICE static void load_alone(Shared& shared, const Mapped<Operand>& operand, const Group& group, int mn,
                                        int k, gpu::Barrier& landed) {
#pragma unroll
    for (int first = 0; first < kSizeMN; first += kPerBox) {
      gpu::tma_load(shared.at(first), box_at<kIsMNMajor>(operand, group, mn + first, k), landed);
    }
  }
};

}  // namespace arcweld::gemm::sm90
