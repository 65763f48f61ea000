// Extra blocks at the start of a grid, which zero the rows of its output that nobody owns.
#pragma once

#include <algorithm>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "moe/groups.h"

namespace arcweld::moe {

// Each block looks after a few consecutive rows, so that the work is spread however long a gap is.
class Zeroers {
 public:
  // No blocks.
  Zeroers() = default;
  explicit Zeroers(const Groups& groups)
      : block_rows_(std::clamp(groups.rows / kEnoughBlocks, 1, kMostRows)),
        blocks_(ceil_div(groups.rows, block_rows_)) {}

  [[nodiscard]] ARCWELD_INLINE int blocks() const { return blocks_; }

  // `Cut` is a `Pieces`.
  template <class Cut>
  ARCWELD_DEVICE void run(const Groups& groups, void* matrix, int width, int block) const {
    if (const int expert = gpu::thread_index() * kSectorExperts; expert < groups.count) {
      gpu::prefetch_line(groups.begins + expert);
      gpu::prefetch_line(groups.ends + expert);
    }
    gpu::await_previous_kernel_then_release();
    const int first = block * block_rows_;
    const int step = static_cast<int>(blockDim.x) * Cut::kSize;
    for (unsigned left = find_unowned(groups, first); left != 0; left &= left - 1) {
      const int row = first + __ffs(static_cast<int>(left)) - 1;
      for (int column = gpu::thread_index() * Cut::kSize; column < width; column += step) {
        Cut::store(matrix, width, row, column, {});
      }
    }
  }

 private:
  static constexpr int kEnoughBlocks = 256;
  static constexpr int kMostRows = 32;  // One bit each.
  static constexpr int kSectorExperts = 8;

  // Every warp goes through all the gaps. Unlike a search's, those loads don't wait for each other.
  [[nodiscard]] ARCWELD_DEVICE unsigned find_unowned(Groups groups, int first) const {
    constexpr int kGapsInFlight = 4;
    const auto bits_below = [&](int row) { return (uint64_t{1} << min(max(row - first, 0), block_rows_)) - 1; };
    unsigned bits = 0;
    for (int round = 0; round <= groups.count; round += kGapsInFlight * gpu::kWarpSize) {
#pragma unroll
      for (int i = 0; i < kGapsInFlight; ++i) {
        const RowRange gap = groups.gap(min(round + i * gpu::kWarpSize + gpu::lane_index(), groups.count));
        bits |= static_cast<unsigned>(bits_below(gap.end) - bits_below(gap.begin));
      }
    }
    return gpu::warp_or(bits);
  }

  int block_rows_ = 1;
  int blocks_ = 0;
};

}  // namespace arcweld::moe
