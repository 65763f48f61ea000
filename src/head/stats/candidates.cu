// In each kernel a block is one warp, and owns a packed row.
#include "head/stats/candidates.cuh"

namespace arcweld::head {
namespace {

using topk::Key;

ARCWELD_DEVICE void reset(const Candidates& candidates, int row, Key threshold, int size = 0) {
  team::for_each(candidates.k, [&](int index) { *candidates.keys.at(row, candidates.capacity + index) = 0; });
  if (gpu::lane_index() > 0) return;
  candidates.thresholds[row] = threshold;
  candidates.counts[row] = size;
}

ARCWELD_DEVICE Key lowest_threshold() { return Key{topk::to_level(-kInfinity)} << 32U; }

// A row's keys, in shared memory. Those that aren't 0 are distinct.
class List {
 public:
  ARCWELD_DEVICE List(const Candidates& candidates, int row) : keys_(&gpu::dynamic_shared<Key>()) {
    const int passed = candidates.counts[row];
    size_ = passed <= candidates.capacity ? passed : candidates.keys.cols;
    const Key* listed = candidates.keys.at(row);
#pragma unroll 8
    for (int index = gpu::lane_index(); index < size_; index += gpu::kWarpSize) {
      const Key key = keys_[index] = listed[index];
      least_ = gpu::Min{}(least_, key);
      most_ = gpu::Max{}(most_, key);
    }
    gpu::butterfly_inwards([&](gpu::Peer peer) {
      least_ = gpu::Min{}(least_, peer(least_));
      most_ = gpu::Max{}(most_, peer(most_));
    });
    __syncwarp();
  }

  // One that just the best k reach, by bisection. If there are fewer, every column reaches it.
  [[nodiscard]] ARCWELD_DEVICE Key threshold(int k) const {
    if (size_ < k) return lowest_threshold();
    Key low = least_;
    Key high = most_;
    for (int reaching = size_; reaching > k && low < high;) {
      const Key middle = high - (high - low) / 2;
      int count = 0;
      team::for_each(size_, [&](int index) { count += keys_[index] >= middle ? 1 : 0; });
      count = gpu::warp_sum(count);
      if (count < k) {
        high = middle - 1;
      } else {
        low = middle;
        reaching = count;
      }
    }
    return low;
  }

  // Writes those that reach `threshold`, in descending order. It uses up the list.
  ARCWELD_DEVICE void write_sorted(Key threshold, Key* out) const {
    int kept = 0;
    for (int first = 0; first < size_; first += gpu::kWarpSize) {
      const int index = first + gpu::lane_index();
      const Key key = index < size_ ? keys_[index] : 0;
      const int place = team::append(key >= threshold, kept);
      __syncwarp();
      if (key >= threshold) keys_[place] = key;
    }
    __syncwarp();
    team::for_each(kept, [&](int index) {
      int place = 0;
      for (int other = 0; other < kept; ++other) place += keys_[other] > keys_[index] ? 1 : 0;
      out[place] = keys_[index];
    });
  }

 private:
  Key* keys_;
  int size_;
  Key least_ = ~Key{0};
  Key most_ = 0;
};

__global__ void __launch_bounds__(gpu::kWarpSize) open_lists(Candidates candidates, int size) {
  gpu::await_previous_kernel();
  reset(candidates, gpu::block_index(), lowest_threshold(), size);
}

__global__ void __launch_bounds__(gpu::kWarpSize) narrow_lists(Candidates candidates, LiveTokens live) {
  gpu::await_previous_kernel();
  const int row = gpu::block_index();
  if (row < live.summary->count) reset(candidates, row, List(candidates, row).threshold(candidates.k));
}

__global__ void __launch_bounds__(gpu::kWarpSize) close_lists(Candidates candidates, LiveTokens live, Records records) {
  gpu::await_previous_kernel();
  const int row = gpu::block_index();
  if (row >= live.summary->count) return;
  const List list(candidates, row);
  list.write_sorted(list.threshold(candidates.k), records.top(live.token_of_row[row]));
}

gpu::Grid grid_with_lists(const Candidates& candidates) {
  return {candidates.keys.rows, gpu::kWarpSize, static_cast<int>(candidates.keys.cols * sizeof(Key))};
}

}  // namespace

void Candidates::open(const gpu::Stream& stream, const LiveTokens& live, int size) const {
  stream.launch(open_lists, {live.capacity, gpu::kWarpSize}, *this, size);
}

void Candidates::narrow(const gpu::Stream& stream, const LiveTokens& live) const {
  stream.launch(narrow_lists, grid_with_lists(*this), *this, live);
}

void Candidates::close(const gpu::Stream& stream, const LiveTokens& live, const Records& records) const {
  stream.launch(close_lists, grid_with_lists(*this), *this, live, records);
}

}  // namespace arcweld::head
