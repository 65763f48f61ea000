// What one block does with one slice of a row: bring it into shared memory, sum it, and write its gradient.
//
// A slice keeps its misalignment in shared memory, so any row arrives in whole 16-byte pieces. Sums then read it an
// element at a time, which makes their order depend on the columns and not on the addresses.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/ptx_sm80.cuh"
#include "loss/passes.h"

namespace arcweld::loss {

using gpu::kWarpSize;

inline constexpr int kMaxThreads = 256;
inline constexpr int kMinBlocks = 4;
inline constexpr int kLaneColumns = 16;
inline constexpr int kTileColumns = kLaneColumns * kWarpSize;  // A warp's, at one time.
inline constexpr int kLineBytes = 128;
inline constexpr int kMaxCluster = 16;

// How rows are cut. It depends on their width and types alone, which is what makes results batch-invariant.
struct Slicing {
  int count;    // Slices in a row.
  int columns;  // In each but the last. A multiple of kTileColumns.
  int threads;

  // Tiles may start a line of the gradient before a slice, and end a tile after it. What they read there is discarded.
  static constexpr int kMarginBytes = 2 * kLineBytes;
  [[nodiscard]] ARCWELD_INLINE int buffer_bytes(DType dtype) const {
    return kMarginBytes + kLineBytes + (columns + kTileColumns) * static_cast<int>(size_of(dtype));
  }
  [[nodiscard]] int shared_bytes(const Inputs& inputs, bool has_teacher) const {
    return buffer_bytes(inputs.logits.dtype) + (has_teacher ? buffer_bytes(inputs.teacher.dtype) : 0);
  }
};

// The `Lanes` of a fold: every lane gets the same result.
struct WarpLanes {
  ARCWELD_DEVICE static float max(float value) {
    // Flipping a negative float's other bits makes floats order as integers do.
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    return __int_as_float(flip(__reduce_max_sync(gpu::kAllLanes, flip(__float_as_int(value)))));
  }
  ARCWELD_DEVICE static int min(int value) { return __reduce_min_sync(gpu::kAllLanes, value); }
  ARCWELD_DEVICE static int sum(int value) { return __reduce_add_sync(gpu::kAllLanes, value); }
  ARCWELD_DEVICE static float sum(float value) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(gpu::kAllLanes, value, distance);
    }
    return value;
  }
};

// A lane's part of a warp's tile: runs of `kRun` columns, with the other lanes' runs between them.
template <int kRun>
struct LaneTile {
  int first;  // The warp's first column.
  float logits[kLaneColumns];
  float teacher[kLaneColumns];

  ARCWELD_DEVICE static constexpr int size() { return kLaneColumns; }
  ARCWELD_DEVICE static constexpr int step(int i) { return i / kRun * kRun * kWarpSize + i % kRun; }
  ARCWELD_DEVICE int column(int i) const { return first + gpu::lane_index() * kRun + step(i); }
  ARCWELD_DEVICE bool may_hold(int wanted) const { return static_cast<unsigned>(wanted - first) < kTileColumns; }
};

template <class Visit>
ARCWELD_DEVICE void with_element(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(gpu::BFloat16{});
  if (dtype == DType::kFloat16) return visit(gpu::Float16{});
  return visit(float{});
}

// Columns [first, end) of one tensor's row, in shared memory.
class Staged {
 public:
  Staged() = default;

  // Starts the copy. The whole block calls this.
  ARCWELD_DEVICE Staged(const Rows& rows, int64_t row, int first, int end, std::byte* buffer) : dtype_(rows.dtype) {
    const int size = dtype_ == DType::kFloat32 ? 4 : 2;
    const int count = end - first;
    const auto* global =
        static_cast<const std::byte*>(rows.data) + (rows.offset(row) + first * rows.column_stride) * size;
    const auto phase = static_cast<int>(reinterpret_cast<std::uintptr_t>(global) % kLineBytes);
    std::byte* shared = buffer + Slicing::kMarginBytes + phase;
    column_zero_ = gpu::shared_address(shared) - static_cast<uint32_t>(first) * size;

    const int shift = size / 2;
    const int head = rows.column_stride == 1 ? min(count, (-phase & 15) >> shift) : count;
    const int body_bytes = (count - head) * size & ~15;
    const int threads = static_cast<int>(blockDim.x);
#pragma unroll 4
    for (int at = gpu::thread_index() * 16; at < body_bytes; at += threads * 16) {
      gpu::copy_async_16(shared + head * size + at, global + head * size + at, 16);
    }
    // The ragged ends, or all of a row whose columns aren't adjacent.
    const int body = body_bytes >> shift;
    for (int i = gpu::thread_index(); i < count - body; i += threads) {
      const int at = i < head ? i : i + body;
      if (size == 4) {
        reinterpret_cast<uint32_t*>(shared)[at] = reinterpret_cast<const uint32_t*>(global)[at * rows.column_stride];
      } else {
        reinterpret_cast<uint16_t*>(shared)[at] = reinterpret_cast<const uint16_t*>(global)[at * rows.column_stride];
      }
    }
  }

  // Columns from `end` on become `banned`.
  template <int kRun>
  ARCWELD_DEVICE void load(const LaneTile<kRun>& tile, int end, float banned, float (&values)[kLaneColumns]) const {
    with_element(dtype_, [&]<class T>(T) {
      using Run = gpu::Vector<T, kRun>;
      const uint32_t address = column_zero_ + tile.column(0) * sizeof(T);
      const auto* own = static_cast<const T*>(__cvta_shared_to_generic(address));
      if (kRun > 1 && address % sizeof(Run) == 0) {
#pragma unroll
        for (int i = 0; i < kLaneColumns; i += kRun) {
          const Run run = *reinterpret_cast<const Run*>(own + tile.step(i));
#pragma unroll
          for (int j = 0; j < kRun; ++j) values[i + j] = run.values[j];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) values[i] = own[tile.step(i)];
      }
    });
    if (tile.first + kTileColumns <= end) return;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) values[i] = tile.column(i) < end ? values[i] : banned;
  }

 private:
  uint32_t column_zero_;  // The shared address that the row's column 0 would have.
  DType dtype_;
};

// Columns [first, end) of one row, which one block owns. Its warps take tiles in turn.
template <bool kHasTeacher>
class Slice {
 public:
  ARCWELD_DEVICE Slice(const Inputs& inputs, const Slicing& slicing, int64_t row, int index)
      : inputs_(inputs),
        slicing_(slicing),
        row_(row),
        first_(index * slicing.columns),
        end_(min(first_ + slicing.columns, inputs.width())) {}

  // Returns once the whole block can read the slice. The row's columns from `unpadded` on are taken as banned.
  ARCWELD_DEVICE void stage(int unpadded) {
    std::byte* buffer = &gpu::dynamic_shared<std::byte>();
    staged_end_ = max(first_, min(end_, unpadded));
    logits_ = Staged(inputs_.logits, row_, first_, staged_end_, buffer);
    if constexpr (kHasTeacher) {
      teacher_ =
          Staged(inputs_.teacher, row_, first_, staged_end_, buffer + slicing_.buffer_bytes(inputs_.logits.dtype));
    }
    gpu::commit_copies();
    gpu::await_copies<0>();
    __syncthreads();
  }

  // Leaves the slice's summary in the first warp. A second call needs a barrier between the two.
  template <class Fold>
  ARCWELD_DEVICE typename Fold::Summary summarize(const Fold& fold) const {
    using Summary = typename Fold::Summary;
    __shared__ gpu::Vector<float> of_warps[kMaxThreads / kWarpSize][sizeof(Summary) / 16];
    auto* const summaries = reinterpret_cast<Summary*>(of_warps);

    Summary summary;
    for (int first = first_ + gpu::warp_index() * kTileColumns; first < staged_end_; first += tile_stride()) {
      LaneTile<1> tile = load<1>(first, fold);
      fold.add(summary, tile);
    }
    fold.merge_lanes(summary, WarpLanes{});
    if (gpu::lane_index() == 0) summaries[gpu::warp_index()] = summary;
    __syncthreads();
    if (gpu::warp_index() == 0) {
      summary = gpu::lane_index() * kWarpSize < slicing_.threads ? summaries[gpu::lane_index()] : Summary{};
      fold.merge_lanes(summary, WarpLanes{});
    }
    return summary;
  }

  // Needs the slice staged, unless the row has no gradient. Here tiles start on lines of the gradient.
  template <class Gradient>
  ARCWELD_DEVICE void write_gradient(const Gradient& gradient, void* destination) const {
    std::byte* const row = inputs_.in_gradient(destination, row_, 0);
    const auto phase = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kLineBytes);
    const int start = first_ - (inputs_.logits.dtype == DType::kFloat32 ? phase / 4 : phase / 2);
    for (int first = start + gpu::warp_index() * kTileColumns; first < end_; first += tile_stride()) {
      LaneTile<kStoreRun> tile{first};
      if (gradient.columns > 0) {
        tile = load<kStoreRun>(first, gradient);
        gradient.replace_logits(tile);
      }
      with_element(inputs_.logits.dtype, [&]<class T>(T) { store(tile, reinterpret_cast<T*>(row)); });
    }
  }

 private:
  static constexpr int kStoreRun = 4;

  ARCWELD_DEVICE int tile_stride() const { return slicing_.threads * kLaneColumns; }

  template <int kRun, class Reader>
  ARCWELD_DEVICE LaneTile<kRun> load(int first, const Reader& reader) const {
    LaneTile<kRun> tile;
    tile.first = first;
    logits_.load(tile, staged_end_, -kInfinity, tile.logits);
    if constexpr (kHasTeacher) teacher_.load(tile, staged_end_, reader.banned_teacher(), tile.teacher);
    return tile;
  }

  template <class T>
  ARCWELD_DEVICE void store(const LaneTile<kStoreRun>& tile, T* row) const {
    using Run = gpu::Vector<T, kStoreRun>;
    T* const own = row + tile.column(0);
    const auto store_run = [&](int i) {
      if constexpr (sizeof(T) == 4) {
        Run run;
#pragma unroll
        for (int j = 0; j < kStoreRun; ++j) run.values[j] = tile.logits[i + j];
        *reinterpret_cast<Run*>(own + tile.step(i)) = run;
      } else {
        gpu::Vector<uint32_t, kStoreRun / 2> run;
#pragma unroll
        for (int j = 0; j < kStoreRun; j += 2)
          run.values[j / 2] = gpu::pack_pair<T>(tile.logits[i + j], tile.logits[i + j + 1]);
        *reinterpret_cast<decltype(run)*>(own + tile.step(i)) = run;
      }
    };
    if (tile.first >= first_ && tile.first + kTileColumns <= end_) {
#pragma unroll
      for (int i = 0; i < kLaneColumns; i += kStoreRun) store_run(i);
      return;
    }
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      if (tile.column(i) >= first_ && tile.column(i) < end_) own[tile.step(i)] = T(tile.logits[i]);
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
