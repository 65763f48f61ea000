// Selection for any row and any k.
#pragma once

#include "decode/topk_row.cuh"

namespace arcweld::topk {

// Finds the k-th best level a byte at a time, from the highest, and then writes the ids in one ordered sweep. Each warp
// owns a span of adjacent blocks, which it reads again from the cache in every pass. Each thread owns a histogram bin.
class RadixSelector {
 public:
  template <class T>
  ARCWELD_DEVICE void select(const Row<T>& row) {
    const Cut cut = find_cut(row);
    int above = 0;
    int ties = 0;
    for_each_level(row, [&](int /*id*/, uint32_t level) {
      above += level > cut.level;
      ties += level == cut.level;
    });
    above = sum_of_earlier_warps(warp_sum(above));
    ties = sum_of_earlier_warps(warp_sum(ties));

    int written = above + min(ties, cut.ties);
    for_each_level(row, [&](int id, uint32_t level) {
      const int tie_rank = ties + earlier_lanes_where(level == cut.level);
      const bool is_selected = level > cut.level || (level == cut.level && tie_rank < cut.ties);
      const int position = written + earlier_lanes_where(is_selected);
      if (is_selected) row.ids[position] = id;
      ties += lanes_where(level == cut.level);
      written += lanes_where(is_selected);
    });
  }

 private:
  static constexpr int kDigitBits = 8;
  static constexpr uint32_t kLastDigit = (1U << kDigitBits) - 1;
  static constexpr uint32_t kOtherBin = kLastDigit + 1;  // Never read: it saves a branch.
  static constexpr int kAllTies = kMaxWidth;
  static_assert(kThreads == 1 << kDigitBits);

  // Every block above `level` is selected, and the first `ties` at it. A bin that is taken whole ends the search.
  struct Cut {
    uint32_t level;
    int ties;
  };

  // Whole warps call `visit`, in the order of ids, so it also sees up to 31 dead blocks.
  template <class T, class Visit>
  static ARCWELD_DEVICE void for_each_level(const Row<T>& row, const Visit& visit) {
    constexpr int kLoadsInFlight = 8;
    const int span = ceil_div(row.count, kThreads) * kWarpSize;
    const int end = min((warp_index() + 1) * span, row.count);
    const T* next = row.scores.data + (warp_index() * span + lane_index()) * row.scores.column_stride();
    const int64_t step = kWarpSize * row.scores.column_stride();
    int start = warp_index() * span;
#pragma unroll 1
    for (; start + kLoadsInFlight * kWarpSize <= end; start += kLoadsInFlight * kWarpSize) {
      float scores[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, next += step) scores[i] = static_cast<float>(*next);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) visit(start + i * kWarpSize + lane_index(), to_level(scores[i]));
    }
#pragma unroll 1
    for (; start < end; start += kWarpSize, next += step) {
      const int id = start + lane_index();
      visit(id, to_level(id < end ? static_cast<float>(*next) : kDeadScore));
    }
  }

  template <class T>
  ARCWELD_DEVICE Cut find_cut(const Row<T>& row) {
    const uint32_t digit = kLastDigit - thread_index();
    Cut cut{.level = 0, .ties = row.k};
#pragma unroll 1
    for (int shift = 32 - kDigitBits; shift >= 0 && cut.ties != kAllTies; shift -= kDigitBits) {
      histogram_[digit] = 0;
      __syncthreads();
      for_each_level(row, [&](int /*id*/, uint32_t level) {
        // The digits found so far cancel out in just those levels that start with them.
        atomicAdd(&histogram_[min((level ^ cut.level) >> shift, kOtherBin)], 1);
      });
      __syncthreads();
      const int own = histogram_[digit];
      const int higher = sum_of_earlier_threads(own);
      if (const int wanted = cut.ties - higher; 0 < wanted && wanted <= own) {
        cut_ = {.level = cut.level | digit << shift, .ties = wanted == own ? kAllTies : wanted};
      }
      __syncthreads();
      cut = cut_;
    }
    return cut;
  }

  ARCWELD_DEVICE int sum_of_earlier_threads(int value) {
    const int sum = gpu::warp_inclusive_sum(value);
    return sum - value + sum_of_earlier_warps(sum);
  }

  // Takes each warp's total from its last lane.
  ARCWELD_DEVICE int sum_of_earlier_warps(int total) {
    if (lane_index() == kWarpSize - 1) warp_totals_[warp_index()] = total;
    __syncthreads();
    const int earlier = lane_index() < warp_index() ? warp_totals_[lane_index()] : 0;
    __syncthreads();
    return warp_sum(earlier);
  }

  int histogram_[kOtherBin + 1];
  int warp_totals_[kWarps];
  Cut cut_;
};

}  // namespace arcweld::topk
