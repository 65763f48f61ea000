// What one block does with one slice of a row: bring it into shared memory, sum it, and write its gradient.
#pragma once

#include "loss/staging.cuh"

namespace arcweld::loss {

// The `Lanes` of a fold: every lane gets the same result.
struct WarpLanes {
  ARCWELD_DEVICE static float max(float value) {
    // Flipping a negative float's other bits makes floats order as integers do.
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    return __int_as_float(flip(__reduce_max_sync(gpu::kAllLanes, flip(__float_as_int(value)))));
  }
  ARCWELD_DEVICE static int min(int value) { return __reduce_min_sync(gpu::kAllLanes, value); }
  ARCWELD_DEVICE static int sum(int value) {
    return static_cast<int>(__reduce_add_sync(gpu::kAllLanes, static_cast<unsigned>(value)));
  }
  ARCWELD_DEVICE static float sum(float value) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(gpu::kAllLanes, value, distance);
    }
    return value;
  }
};

// Columns [first, end) of one row, which one block owns. It is summed in rounds, in which each warp takes one tile.
//
// A `Copier` brings in the slice's bodies:
//   start(logits, teacher, columns, round_columns)   the whole block calls this...
//   finish()                                         ...and then this, which is also a barrier
//   await(round)                                     waits for a round's columns, after the earlier rounds'
template <bool kHasTeacher>
class Slice {
 public:
  ARCWELD_DEVICE Slice(const Inputs& inputs, const Slicing& slicing, int64_t row, int index)
      : inputs_(inputs),
        slicing_(slicing),
        row_(row),
        warp_(gpu::uniform_warp_index()),
        first_(index * slicing.columns),
        end_(min(first_ + slicing.columns, inputs.width())) {}

  ARCWELD_DEVICE bool is_first_warp() const { return warp_ == 0; }

  // Only a hint to L2, so it may come before the logits have been written.
  ARCWELD_DEVICE void prefetch() {
    locate(end_);
    logits_.prefetch();
    if constexpr (kHasTeacher) teacher_.prefetch();
  }

  // The row's columns from `unpadded` on are taken as banned.
  template <class Copier>
  ARCWELD_DEVICE void stage(int unpadded, Copier& copier) {
    locate(unpadded);
    copier.start(logits_.body(), teacher_.body(), staged_end_ - first_, slicing_.threads * kSummed);
    logits_.copy_ends(1);
    if constexpr (kHasTeacher) teacher_.copy_ends(2);
    copier.finish();
  }

  // Leaves the slice's summary in the first warp.
  template <class Fold, class Copier>
  ARCWELD_DEVICE Fold::Summary summarize(const Fold& fold, Copier& copier) const {
    using Summary = Fold::Summary;
    __shared__ uint4 of_warps[kMaxThreads / kWarpSize][sizeof(Summary) / sizeof(uint4)];
    auto* const summaries = reinterpret_cast<Summary*>(of_warps);

    Summary summary;
    LaneTile<kSummed, 1> tile{first_ + warp_ * kSummed * kWarpSize, gpu::lane_index()};
    for (int round = 0; tile.first < staged_end_; ++round, tile.first += slicing_.threads * kSummed) {
      copier.await(round);
      load(tile, fold);
      fold.add(summary, tile);
    }
    fold.merge_lanes(summary, WarpLanes{});
    if (gpu::lane_index() == 0) summaries[warp_] = summary;
    __syncthreads();
    if (is_first_warp()) {
      summary = gpu::lane_index() * kWarpSize < slicing_.threads ? summaries[gpu::lane_index()] : Summary{};
      fold.merge_lanes(summary, WarpLanes{});
    }
    return summary;
  }

  // Needs the whole slice landed, unless the row has no gradient. Here tiles start on lines of the gradient.
  template <class Gradient>
  ARCWELD_DEVICE void write_gradient(const Gradient& gradient, void* destination) const {
    std::byte* const row = inputs_.in_gradient(destination, row_, 0);
    const auto phase = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kLineBytes);
    const int start = first_ - (inputs_.logits.dtype == DType::kFloat32 ? phase / 4 : phase / 2);
    WrittenTile tile{start + warp_ * WrittenTile::kWarpColumns, gpu::lane_index() * kStoreRun};
    for (; tile.first < end_; tile.first += slicing_.threads * kWrittenColumns) {
      if (gradient.columns > 0) {
        load(tile, gradient);
        gradient.replace_logits(tile);
      } else {
        for (float& value : tile.logits) value = 0;
      }
      with_element(inputs_.logits.dtype, [&]<class T>(T) { store(tile, reinterpret_cast<T*>(row)); });
    }
  }

 private:
  static constexpr int kSummed = summed_columns(kHasTeacher);
  static constexpr int kStoreRun = 4;
  using WrittenTile = LaneTile<kWrittenColumns, kStoreRun>;

  ARCWELD_DEVICE void locate(int unpadded) {
    std::byte* const buffer = &gpu::dynamic_shared<std::byte>();
    staged_end_ = max(first_, min(end_, unpadded));
    logits_ = Staged(inputs_.logits, row_, first_, staged_end_, buffer);
    if constexpr (kHasTeacher) {
      teacher_ =
          Staged(inputs_.teacher, row_, first_, staged_end_, buffer + slicing_.buffer_bytes(inputs_.logits.dtype));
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
  int warp_;
  int first_;
  int end_;
  int staged_end_;
  Staged logits_;
  Staged teacher_;
};

}  // namespace arcweld::loss
