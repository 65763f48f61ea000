// Selection for a k of at most 32, by comparing a few keys with each other.
#pragma once

#include <climits>
#include <type_traits>

#include "decode/topk_row.cuh"

namespace arcweld::topk {

// Bit i is `condition(i)`. A sum of conditions would compile to one long chain of dependent instructions.
template <int kBits, class Condition>
ARCWELD_DEVICE uint32_t bits_where(const Condition& condition) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kBits; ++i) bits |= condition(i) ? 1U << i : 0;
  return bits;
}

// A row of at most 32 blocks, in one warp. Each lane owns a block, and counts those that beat it.
template <class T>
ARCWELD_DEVICE void select_in_warp(const Row<T>& row) {
  const int lane = lane_index();
  const uint32_t level = to_level(lane < row.count ? static_cast<float>(row.scores[lane]) : kDeadScore);
  const int rank = __popc(bits_where<kWarpSize - 1>([&](int i) {
    // The highest bit in which two lanes differ tells which has the lower id, and so wins a tie.
    const int flip = i + 1;
    const uint32_t loses_tie = lane >> (31 - __builtin_clz(flip)) & 1;
    return gpu::Peer{flip}(level) > level - loses_tie;
  }));
  const int position = earlier_lanes_where(rank < row.k);
  if (rank < row.k) row.ids[position] = lane;
}

// Compares 32 values in all pairs. In every warp a lane owns the same value, and each warp tries it on a few rivals.
// A barrier must come between `reset`, `mark` and `marked`.
class AllPairs {
 public:
  ARCWELD_DEVICE void reset() {
    if (thread_index() < kWarpSize) rivals_[thread_index()] = 0;
  }

  // This warp's share of the rivals.
  template <class Condition>
  static ARCWELD_DEVICE uint32_t rivals_where(const Condition& condition) {
    constexpr int kShare = kWarpSize / kWarps;
    const int first = warp_index() * kShare;
    return bits_where<kShare>([&](int i) { return condition(first + i); }) << first;
  }

  ARCWELD_DEVICE void mark(uint32_t rivals) { atomicOr(&rivals_[lane_index()], rivals); }

  // A bit for each rival.
  [[nodiscard]] ARCWELD_DEVICE uint32_t marked() const { return rivals_[lane_index()]; }

 private:
  uint32_t rivals_[kWarpSize];
};

// What the pruner goes by at first.
struct ByScore {
  ARCWELD_DEVICE float operator()(float score, int /*id*/) const { return score; }
};

// Tells the blocks that score `tie` apart by their ids, and only keeps the others on their side of those.
struct ByIdAmongTies {
  float tie;

  ARCWELD_DEVICE float operator()(float score, int id) const {
    if (without_nan(score) == tie) return static_cast<float>(-id);
    return score > tie ? kInfinity : -kInfinity;
  }
};

// A thread's part of `kItems * kThreads` adjacent blocks, in registers. A NaN is never the best, and reaches nothing.
template <int kItems>
struct Tile {
  static constexpr int kSize = kItems * kThreads;

  int first_id;
  float merits[kItems];

  [[nodiscard]] ARCWELD_DEVICE int id(int item) const { return first_id + item * kThreads; }

  template <class T, class Merit>
  ARCWELD_DEVICE void load(const Row<T>& row, int start, const Merit& merit) {
    first_id = start + thread_index();
    const T* first = row.scores.data + first_id;
    const int rest = row.count - first_id;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int offset = item * kThreads;
      merits[item] = merit(offset < rest ? static_cast<float>(first[offset]) : kDeadScore, id(item));
    }
  }

  [[nodiscard]] ARCWELD_DEVICE float best() const {
    float best = merits[0];
#pragma unroll
    for (int item = 1; item < kItems; ++item) best = fmaxf(best, merits[item]);
    return best;
  }

  // A bit for each item.
  [[nodiscard]] ARCWELD_DEVICE uint32_t reaching(float threshold) const {
    return bits_where<kItems>([&](int item) { return merits[item] >= threshold; });
  }
};

// Deals a row's blocks into 32 groups. At least k blocks reach the k-th best of the groups' best scores, and seldom
// many more: 22 on average for k = 16, however long the row and however close its scores. Only those are ranked.
class Pruner {
 public:
  static constexpr int kLargestK = kWarpSize;

  // A barrier must come between this and `select`.
  ARCWELD_DEVICE void reset() {
    candidates_[thread_index()] = 0;
    if (thread_index() == 0) candidate_count_ = 0;
    by_score_.reset();
    by_id_.reset();
    better_.reset();
    earlier_.reset();
  }

  // Takes a row of more than 32 adjacent scores. Returns false, having written no id, if too many reach the threshold.
  template <class T>
  ARCWELD_DEVICE bool select(const Row<T>& row) {
    if (row.count <= Tile<1>::kSize) {
      collect<1>(row);
    } else if (row.count <= Tile<4>::kSize) {
      collect<4>(row);
    } else {
      collect<kMostItems>(row);
    }
    __syncthreads();
    if (const int count = static_cast<int>(candidate_count_); count > kWarpSize) {
      if (count > kThreads) return false;
      keep_32_best(count);
    }
    write_best(row.k, row.ids);
    return true;
  }

 private:
  static constexpr int kMostItems = 16;

  struct Threshold {
    float merit;
    bool is_tied;  // -inf always is: NaN and the dead blocks share it.
  };

  // A group has one thread of each warp. Adjacent blocks fall into different groups, and a skew between the warps
  // spreads scores that repeat with a short period.
  class Groups {
   public:
    ARCWELD_DEVICE void reset() {
      if (thread_index() < kWarpSize) levels_[thread_index()] = 0;
      better_.reset();
    }

    ARCWELD_DEVICE Threshold kth_best(float thread_best, int k) {
      atomicMax(&levels_[(lane_index() + warp_index()) % kWarpSize], to_level(thread_best));
      __syncthreads();
      const uint32_t own = levels_[lane_index()];
      better_.mark(AllPairs::rivals_where([&](int rival) { return levels_[rival] > own; }));
      __syncthreads();
      const uint32_t level = gpu::warp_min(__popc(better_.marked()) < k ? own : UINT_MAX);
      const float merit = to_score(level);
      return {.merit = merit, .is_tied = lanes_where(own == level) > 1 || merit == -kInfinity};
    }

   private:
    alignas(16) uint32_t levels_[kWarpSize];
    AllPairs better_;
  };

  // Any number of blocks may share a tied threshold. The second round's can't be tied: fewer than k groups are above
  // the tie, and at least k reach it.
  template <int kItems, class T>
  ARCWELD_DEVICE void collect(const Row<T>& row) {
    const Threshold threshold = collect_unless_tied<kItems>(row, by_score_, ByScore{});
    if (threshold.is_tied) collect_unless_tied<kItems>(row, by_id_, ByIdAmongTies{threshold.merit});
  }

  // The last tile stays in registers. Any others are read again, by just the threads that have a candidate.
  template <int kItems, class T, class Merit>
  ARCWELD_DEVICE Threshold collect_unless_tied(const Row<T>& row, Groups& groups, const Merit& merit) {
    constexpr bool kIsOneTile = kItems < kMostItems;
    Tile<kItems> tile;
    float best = -kInfinity;
    int start = 0;
    for (;; start += Tile<kItems>::kSize) {
      tile.load(row, start, merit);
      best = fmaxf(best, tile.best());
      if (kIsOneTile || row.count - start <= Tile<kItems>::kSize) break;
    }
    const Threshold threshold = groups.kth_best(best, row.k);
    if (threshold.is_tied || best < threshold.merit) return threshold;

    if constexpr (kItems == 1 && std::is_same_v<Merit, ByScore>) {
      add_candidate(to_key(best, tile.first_id));
    } else {
      while (true) {
        add_candidates(row, tile, tile.reaching(threshold.merit));
        if (kIsOneTile || start == 0) break;
        start -= Tile<kItems>::kSize;
        tile.load(row, start, merit);
      }
    }
    return threshold;
  }

  // Registers can't be indexed, but the scores are still in L1.
  template <int kItems, class T>
  ARCWELD_DEVICE void add_candidates(const Row<T>& row, const Tile<kItems>& tile, uint32_t items) {
    while (items != 0) {
      const int item = 31 - __clz(static_cast<int>(items));
      items ^= 1U << item;
      add_candidate(to_key(static_cast<float>(row.scores.data[tile.id(item)]), tile.id(item)));
    }
  }

  // The compiler would gather a warp's `atomicAdd`s into one, which takes longer.
  ARCWELD_DEVICE void add_candidate(Key key) {
    const uint32_t slot = atomicInc(&candidate_count_, INT_MAX);
    if (slot < kThreads) candidates_[slot] = key;
  }

  // Each thread owns a candidate.
  ARCWELD_DEVICE void keep_32_best(int count) {
    constexpr int kStep = 8;
    const Key own = candidates_[thread_index()];
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < count && own != 0; first += kStep) {
      rank += __popc(bits_where<kStep>([&](int i) { return candidates_[first + i] > own; }));
    }
    __syncthreads();
    if (own != 0 && rank < kWarpSize) candidates_[rank] = own;
    __syncthreads();
  }

  // Each lane owns one of the first 32 candidates.
  ARCWELD_DEVICE void write_best(int k, Strided<int> ids) {
    const Key own = candidates_[lane_index()];
    const uint32_t better = AllPairs::rivals_where([&](int rival) { return candidates_[rival] > own; });
    const uint32_t earlier = AllPairs::rivals_where([&](int rival) { return id_of(candidates_[rival]) < id_of(own); });
    better_.mark(better);
    earlier_.mark(earlier);
    __syncthreads();
    if (warp_index() > 0) return;
    const bool is_selected = __popc(better_.marked()) < k;
    const int position = __popc(vote(is_selected) & earlier_.marked());
    if (is_selected) ids[position] = id_of(own);
  }

  // In the order of arrival, which the result doesn't depend on. Empty slots hold 0, which every key beats.
  alignas(16) Key candidates_[kThreads];
  uint32_t candidate_count_;
  Groups by_score_;
  Groups by_id_;
  AllPairs better_;
  AllPairs earlier_;
};

}  // namespace arcweld::topk
