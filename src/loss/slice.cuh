// What one block does with one slice of a row: bring it into shared memory, sum it, and write its gradient.
#pragma once

#include "cuda/reduce.cuh"
#include "loss/staging.cuh"

namespace arcweld::loss {

// The `Lanes` of a fold: every lane gets the same result.
struct WarpLanes {
  ARCWELD_DEVICE static float max(float value) { return gpu::warp_max(value); }
  ARCWELD_DEVICE static int min(int value) { return gpu::warp_min(value); }
  ARCWELD_DEVICE static auto sum(auto value) { return gpu::warp_sum(value); }
};

// Where a block's warps leave their summaries, in shared memory. A barrier goes between the two calls.
template <class Summary>
class WarpSummaries {
 public:
  ARCWELD_DEVICE void leave(const Summary& summary) {
    if (gpu::lane_index() == 0) *reinterpret_cast<Summary*>(slots_[gpu::warp_index()]) = summary;
  }

  // One whole warp calls this.
  template <class Fold>
  ARCWELD_DEVICE Summary merge(const Fold& fold, const Slicing& slicing) const {
    Summary summary;
    if (gpu::lane_index() * kWarpSize < slicing.threads) {
      summary = *reinterpret_cast<const Summary*>(slots_[gpu::lane_index()]);
    }
    fold.merge_lanes(summary, WarpLanes{});
    return summary;
  }

 private:
  uint4 slots_[kMaxThreads / kWarpSize][sizeof(Summary) / sizeof(uint4)];
};

// Columns [first, end) of one row, which a block's first `slicing.threads` threads own. They sum it in rounds, in which
// each warp takes one tile.
template <bool kHasTeacher>
class Slice {
 public:
  // The row's columns from `unpadded` on are taken as banned.
  ARCWELD_DEVICE Slice(const Inputs& inputs, const Slicing& slicing, int64_t row, int index, int unpadded)
      : inputs_(inputs),
        slicing_(slicing),
        row_(row),
        first_(index * slicing.columns),
        end_(min(first_ + slicing.columns, inputs.width())),
        staged_end_(max(first_, min(end_, unpadded))) {
    std::byte* const buffer = &gpu::dynamic_shared<std::byte>();
    logits_ = Staged(inputs.logits, row, first_, staged_end_, buffer);
    if constexpr (kHasTeacher) {
      teacher_ = Staged(inputs.teacher, row, first_, staged_end_, buffer + slicing.buffer_bytes(inputs.logits.dtype));
    }
  }

  // Only a hint to L2, so it may come before the logits have been written.
  ARCWELD_DEVICE void prefetch() const {
    logits_.prefetch();
    if constexpr (kHasTeacher) teacher_.prefetch();
  }

  // The slice arrives in two parts. These are the kernel's to copy, round by round if it likes...
  ARCWELD_DEVICE const Body& logits_body() const { return logits_.body(); }
  ARCWELD_DEVICE const Body& teacher_body() const { return teacher_.body(); }
  ARCWELD_DEVICE int round_columns() const { return slicing_.threads * kSummed; }
  ARCWELD_DEVICE int staged_columns() const { return staged_end_ - first_; }

  // ...and this copies the rest. The teacher's starts from the last thread, so that the two tensors' loads overlap.
  ARCWELD_DEVICE void copy_ends() const {
    logits_.copy_ends(gpu::thread_index(), slicing_.threads);
    if constexpr (kHasTeacher) teacher_.copy_ends(slicing_.threads - 1 - gpu::thread_index(), slicing_.threads);
  }

  // The summary of the warp's tiles. `await(round)` waits for a round's columns.
  template <class Fold, class Await>
  ARCWELD_DEVICE Fold::Summary summarize(const Fold& fold, const Await& await) const {
    typename Fold::Summary summary;
    auto tile = first_tile<SummedTile>(first_);
    for (int round = 0; tile.first < staged_end_; ++round, tile.first += round_columns()) {
      await(round);
      load(tile, fold);
      fold.add(summary, tile);
    }
    if constexpr (kHasTeacher) {
      auto whole = fold.merged_lanes(summary, WarpLanes{});
      if (fold.is_confident(whole)) whole.set_rest(sum_rest(fold, summary, whole));
      return whole;
    } else {
      fold.merge_lanes(summary, WarpLanes{});
      return summary;
    }
  }

  // Needs the whole slice landed, unless the row has no gradient. Here tiles start on lines of the gradient.
  template <class Gradient>
  ARCWELD_DEVICE void write_gradient(const Gradient& gradient, void* destination) const {
    std::byte* const row = inputs_.in_gradient(destination, row_, 0);
    const auto phase = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kLineBytes);
    const int start = first_ - (inputs_.logits.dtype == DType::kFloat32 ? phase / 4 : phase / 2);
    auto tile = first_tile<WrittenTile>(start);
    for (; tile.first < end_; tile.first += slicing_.threads * kWrittenColumns) {
      if (gradient.columns > 0) {
        load(tile, gradient);
        gradient.replace_logits(tile);
      } else {
        for (float& value : tile.logits) value = 0;
      }
      gpu::with_element(inputs_.logits.dtype, [&]<class T>(T) { store(tile, reinterpret_cast<T*>(row)); });
    }
  }

 private:
  static constexpr int kSummed = summed_columns(kHasTeacher);
  static constexpr int kStoreRun = 4;
  using SummedTile = LaneTile<kSummed, 4>;
  using WrittenTile = LaneTile<kWrittenColumns, kStoreRun>;

  template <class Tile>
  ARCWELD_DEVICE Tile first_tile(int start) const {
    return {start + gpu::uniform_warp_index() * Tile::kWarpColumns, gpu::lane_index() * Tile::kRunColumns,
            inputs_.logits.dtype != DType::kFloat32};
  }

  // Only the lane that has the likeliest token has rounded others away. The warp shares out that lane's runs, and sums
  // them again in place of its summary.
  ARCWELD_DEVICE DistillSummary sum_rest(const DistillFold& fold, const DistillSummary& own,
                                         const DistillSummary& whole) const {
    constexpr int kRun = SummedTile::kRunColumns;
    constexpr int kRunsInTile = kSummed / kRun;
    const int owner = gpu::warp_min(fold.has_likeliest(own, whole) ? gpu::lane_index() : kWarpSize);
    DistillSummary rest = gpu::lane_index() == owner ? whole.with_no_terms() : own;
    LaneTile<kRun, kRun> run{first_tile<SummedTile>(first_).first + gpu::lane_index() / kRunsInTile * round_columns() +
                                 SummedTile::step(gpu::lane_index() % kRunsInTile * kRun),
                             owner * kRun};
#pragma unroll 1
    for (; run.first < staged_end_; run.first += kWarpSize / kRunsInTile * round_columns()) {
      load(run, fold);
      fold.add_rest(rest, run, whole);
    }
    return fold.merged_lanes(rest, WarpLanes{});
  }

  template <class Tile, class Reader>
  ARCWELD_DEVICE void load(Tile& tile, const Reader& reader) const {
    logits_.load(tile, staged_end_, -kInfinity, tile.logits);
    if constexpr (kHasTeacher) teacher_.load(tile, staged_end_, reader.banned_teacher(), tile.teacher);
  }

  template <class T>
  ARCWELD_DEVICE static void store_run(const float* values, T* to) {
    if constexpr (sizeof(T) == sizeof(float)) {
      *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
    } else {
      *reinterpret_cast<uint2*>(to) = {gpu::pack_pair<T>(values[0], values[1]),
                                       gpu::pack_pair<T>(values[2], values[3])};
    }
  }

  template <class T>
  ARCWELD_DEVICE void store(const WrittenTile& tile, T* row) const {
    T* const own = row + tile.column(0);
    if (tile.first >= first_ && tile.first + WrittenTile::kWarpColumns <= end_) {
#pragma unroll
      for (int i = 0; i < kWrittenColumns; i += kStoreRun) store_run(tile.logits + i, own + WrittenTile::step(i));
      return;
    }
#pragma unroll
    for (int i = 0; i < kWrittenColumns; ++i) {
      if (tile.column(i) >= first_ && tile.column(i) < end_) own[WrittenTile::step(i)] = T(tile.logits[i]);
    }
  }

  const Inputs& inputs_;
  const Slicing& slicing_;
  int64_t row_;
  int first_;
  int end_;
  int staged_end_;
  Staged logits_;
  Staged teacher_;
};

}  // namespace arcweld::loss
