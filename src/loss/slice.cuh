// What one block does with one slice of a row: bring it into shared memory, sum it, and write its gradient.
#pragma once

#include "cuda/reduce.cuh"
#include "loss/staging.cuh"

namespace arcweld::loss {

// The `Lanes` of a fold: every lane gets the same result.
struct WarpLanes {
  ARCWELD_DEVICE static bool any(bool value) { return __any_sync(gpu::kAllLanes, value ? 1 : 0) != 0; }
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

  // Gives each lane one warp's summary, or an empty one.
  ARCWELD_DEVICE Summary take(const Slicing& slicing) const {
    const bool has_warp = gpu::lane_index() * kWarpSize < slicing.threads;
    return has_warp ? *reinterpret_cast<const Summary*>(slots_[gpu::lane_index()]) : Summary{};
  }

 private:
  uint4 slots_[kMaxThreads / kWarpSize][sizeof(Summary) / sizeof(uint4)];
};

// Columns [first, end) of one row, which a block's first `slicing.threads` threads own. They sum it in rounds, in which
// each warp takes one tile. `kIsBf16` promises that of every input.
template <bool kHasTeacher, Form kForm = Form::kAny, bool kIsBf16 = false>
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
    logits_ = Staged(inputs.logits, dtype_of(inputs.logits), row, first_, staged_end_, buffer);
    if constexpr (kHasTeacher) {
      teacher_ = Staged(inputs.teacher, dtype_of(inputs.teacher), row, first_, staged_end_,
                        buffer + slicing.buffer_bytes(logits_.dtype()));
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
    int round = 0;
    if constexpr (std::is_same_v<Fold, JsdFold>) {
      for (; fold.may_be_far() && tile.first < staged_end_; ++round, tile.first += round_columns()) {
        await(round);
        load(tile, fold);
        const auto [sums, margin] = fold.sum_plainly(tile);
        if (WarpLanes::any(!JsdFold::is_far(gpu::warp_sum(margin)))) break;
        fold.merge(summary, sums);
      }
    }
    for (; tile.first < staged_end_; ++round, tile.first += round_columns()) {
      await(round);
      load(tile, fold);
      fold.add(summary, tile);
    }
    if constexpr (std::is_same_v<Fold, DistillFold>) {
      auto whole = fold.merged_lanes(summary, WarpLanes{});
      if (fold.is_confident(whole)) whole = sum_rest(fold, summary, whole);
      if (fold.is_near(whole)) whole.curve = sum_curve(fold, whole);
      return whole;
    } else {
      if constexpr (!kHasTeacher) {
        if (fold.extras.mean && inputs_.column_weights.are_given) sum_weighted(fold, summary);
      }
      fold.merge_lanes(summary, WarpLanes{});
      return summary;
    }
  }

  // Needs the whole slice landed, unless the row has no gradient.
  template <class Gradient>
  ARCWELD_DEVICE void write_gradient(const Gradient& gradient, void* destination) const {
    if (gradient.columns <= 0) {
      return write_tiles<WrittenTile>(destination, [](WrittenTile& tile) {
        for (float& value : tile.logits) value = 0;
      });
    }
    // The longest arithmetic stays out of the usual loop.
    Gradient usual = gradient;
    if constexpr (kForm == Form::kAny && kHasTeacher) {
      Gradient jsd = gradient;
      jsd.template narrow<Form::kJsd>();
      if (gradient.is_jsd) return differentiate<WrittenTile>(jsd, destination);
      usual.is_jsd = false;
    } else if constexpr (kForm == Form::kAny) {
      const WeightedGradient weighted{gradient, inputs_.column_weights};
      if (weighted.is_needed()) return differentiate<Run>(weighted, destination);
    }
    differentiate<WrittenTile>(usual, destination);
  }

 private:
  static constexpr int kSummed = summed_columns(kHasTeacher);
  static constexpr int kRun = 4;
  using SummedTile = LaneTile<kSummed, kRun, kForm>;
  using WrittenTile = LaneTile<kWrittenColumns, kRun, kForm>;
  using Run = LaneTile<kRun, kRun, kForm>;  // For the rarer passes, whose code it keeps short.

  ARCWELD_DEVICE static DType dtype_of(const Rows& rows) { return kIsBf16 ? DType::kBFloat16 : rows.dtype; }

  template <class Tile>
  ARCWELD_DEVICE Tile tile_at(int first) const {
    return {first, gpu::lane_index() * Tile::kRunColumns, logits_.dtype() != DType::kFloat32};
  }

  template <class Tile>
  ARCWELD_DEVICE Tile first_tile(int start) const {
    return tile_at<Tile>(start + gpu::uniform_warp_index() * Tile::kWarpColumns);
  }

  // Only the lane that has the likeliest token has rounded others away. The warp shares out that lane's runs, and sums
  // them again in place of its summary.
  ARCWELD_DEVICE DistillSummary sum_rest(const DistillFold& fold, const DistillSummary& own,
                                         const DistillSummary& whole) const {
    constexpr int kRunsInTile = kSummed / kRun;
    const int owner = gpu::warp_min(fold.has_likeliest(own, whole) ? gpu::lane_index() : kWarpSize);
    DistillSummary rest = gpu::lane_index() == owner ? whole.with_no_terms() : own;
    fold.raise(rest, whole.weighing.max, whole.other.max);
    Run run{first_tile<SummedTile>(first_).first + gpu::lane_index() / kRunsInTile * round_columns() +
                SummedTile::step(gpu::lane_index() % kRunsInTile * kRun),
            owner * kRun};
#pragma unroll 1
    for (; run.first < staged_end_; run.first += kWarpSize / kRunsInTile * round_columns()) {
      load(run, fold);
      fold.add_rest(rest, run);
    }
    fold.merge_lanes(rest, WarpLanes{});
    return rest;
  }

  ARCWELD_DEVICE float sum_curve(const DistillFold& fold, const DistillSummary& whole) const {
    float curve = 0;
#pragma unroll 1
    for (auto tile = first_tile<SummedTile>(first_); tile.first < staged_end_; tile.first += round_columns()) {
      load(tile, fold);
      curve += fold.curve_of(tile, whole);
    }
    return gpu::warp_sum(curve);
  }

  // A warp takes the columns of its own tiles, which are the ones that it has seen land.
  ARCWELD_DEVICE void sum_weighted(const SoftmaxFold& fold, softmax::Summary& summary) const {
    summary.total = 0;
#pragma unroll 1
    for (int first = first_tile<SummedTile>(first_).first; first < staged_end_; first += round_columns()) {
      const int end = min(first + SummedTile::kWarpColumns, staged_end_);
#pragma unroll 1
      for (auto run = tile_at<Run>(first); run.first < end; run.first += Run::kWarpColumns) {
        load(run, fold);
        fold.add_weighted(summary, run, inputs_.column_weights);
      }
    }
  }

  template <class Tile, class Gradient>
  ARCWELD_DEVICE void differentiate(const Gradient& gradient, void* destination) const {
    write_tiles<Tile>(destination, [&](Tile& tile) {
      load(tile, gradient);
      gradient.replace_logits(tile);
    });
  }

  // Here tiles start on lines of the gradient.
  template <class Tile, class Fill>
  ARCWELD_DEVICE void write_tiles(void* destination, const Fill& fill) const {
    std::byte* const row = inputs_.in_gradient(destination, row_, 0);
    const auto phase = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kLineBytes);
    const int start = first_ - (logits_.dtype() == DType::kFloat32 ? phase / 4 : phase / 2);
    auto tile = first_tile<Tile>(start);
    for (; tile.first < end_; tile.first += slicing_.threads * Tile::size()) {
      fill(tile);
      gpu::with_element(logits_.dtype(), [&]<class T>(T) { store(tile, reinterpret_cast<T*>(row)); });
    }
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

  template <class Tile, class T>
  ARCWELD_DEVICE void store(const Tile& tile, T* row) const {
    T* const own = row + tile.column(0);
    if (tile.first >= first_ && tile.first + Tile::kWarpColumns <= end_) {
#pragma unroll
      for (int i = 0; i < Tile::size(); i += kRun) store_run(tile.logits + i, own + Tile::step(i));
      return;
    }
#pragma unroll
    for (int i = 0; i < Tile::size(); ++i) {
      if (tile.column(i) >= first_ && tile.column(i) < end_) own[Tile::step(i)] = T(tile.logits[i]);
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
