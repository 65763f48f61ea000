// Part of a row in shared memory, and the tiles that warps read from it.
//
// It keeps its misalignment there, so any row arrives in whole 16-byte pieces. A lane then gets the same columns
// whether or not it can read them in one access, so the order of a sum doesn't depend on the addresses.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/with_element.cuh"
#include "loss/slicing.h"

namespace arcweld::loss {

using gpu::kWarpSize;

// A lane's part of a warp's tile: runs of `kRun` columns, with the other lanes' runs between them.
template <int kSize, int kRun, Form kKnown>
struct LaneTile {
  static constexpr Form kForm = kKnown;
  static constexpr int kRunColumns = kRun;
  static constexpr int kWarpColumns = kSize * kWarpSize;

  int first;         // The warp's first column.
  int own;           // The lane's, counted from that.
  bool had_16_bits;  // Whether the logits did.
  float logits[kSize];
  float teacher[kSize];

  ARCWELD_DEVICE static constexpr int size() { return kSize; }
  ARCWELD_DEVICE static constexpr int step(int i) { return i / kRun * kRun * kWarpSize + i % kRun; }
  ARCWELD_DEVICE int column(int i) const { return first + own + step(i); }
  ARCWELD_DEVICE bool may_hold(int wanted) const { return static_cast<unsigned>(wanted - first) < kWarpColumns; }
};

// The whole, aligned 16-byte pieces of a staged part.
struct Body {
  std::byte* shared = nullptr;
  const std::byte* global = nullptr;
  int bytes = 0;
  int element_bytes = 0;
};

// Columns [first, end) of one tensor's row.
class Staged {
 public:
  Staged() = default;

  ARCWELD_DEVICE Staged(const Rows& rows, DType dtype, int64_t row, int first, int end, std::byte* buffer)
      : stride_(rows.column_stride), count_(end - first), dtype_(dtype) {
    const int shift = dtype_ == DType::kFloat32 ? 2 : 1;
    const int size = 1 << shift;
    const auto* global = static_cast<const std::byte*>(rows.data) + (rows.offset(row) + first * stride_) * size;
    const auto phase = static_cast<int>(reinterpret_cast<std::uintptr_t>(global) % kLineBytes);
    std::byte* shared = buffer + Slicing::kMarginBytes + phase;
    column_zero_ = gpu::shared_address(shared) - static_cast<uint32_t>(first) * size;
    head_ = stride_ == 1 ? min(count_, (-phase & 15) >> shift) : count_;
    const int head_bytes = head_ * size;
    body_ = {shared + head_bytes, global + head_bytes, (count_ - head_) * size & ~15, size};
  }

  ARCWELD_DEVICE DType dtype() const { return dtype_; }
  ARCWELD_DEVICE const Body& body() const { return body_; }

  ARCWELD_DEVICE void prefetch() const {
    if (body_.bytes > 0) gpu::prefetch_to_l2(body_.global, body_.bytes);
  }

  // Copies all but the body: the ragged ends, or everything if the columns aren't adjacent. It is shared by
  // `threads` threads, of which this one is the `first`th.
  ARCWELD_DEVICE void copy_ends(int first, int threads) const {
    if (count_ * body_.element_bytes == body_.bytes) return;
    const auto copy = [&]<class Bits>(Bits) {
      const int skipped = body_.bytes / static_cast<int>(sizeof(Bits));
      Bits* const to = reinterpret_cast<Bits*>(body_.shared) - head_;
      const Bits* const from = reinterpret_cast<const Bits*>(body_.global) - head_;
#pragma unroll 1
      for (int i = first; i < count_ - skipped; i += threads) {
        const int at = i < head_ ? i : i + skipped;
        to[at] = from[at * stride_];
      }
    };
    dtype_ == DType::kFloat32 ? copy(uint32_t{}) : copy(std::uint16_t{});
  }

  // Columns from `end` on become `banned`.
  template <int kSize, int kRun, Form kForm>
  ARCWELD_DEVICE void load(const LaneTile<kSize, kRun, kForm>& tile, int end, float banned,
                           float (&values)[kSize]) const {
    gpu::with_element(dtype_, [&]<class T>(T) {
      using Run = gpu::Pack<T, kRun>;
      const uint32_t address = column_zero_ + tile.column(0) * sizeof(T);
      const auto* own = static_cast<const T*>(__cvta_shared_to_generic(address));
      if ((column_zero_ + tile.first * sizeof(T)) % sizeof(Run) == 0) {
#pragma unroll
        for (int i = 0; i < kSize; i += kRun) {
          const Run run = *reinterpret_cast<const Run*>(own + tile.step(i));
#pragma unroll
          for (int j = 0; j < kRun; ++j) values[i + j] = run[j];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) values[i] = own[tile.step(i)];
      }
    });
    if (tile.first + tile.kWarpColumns <= end) return;
    const int left = end - tile.column(0);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = tile.step(i) < left ? values[i] : banned;
  }

 private:
  Body body_;
  int64_t stride_;
  int count_;
  int head_;              // The columns before the body.
  uint32_t column_zero_;  // The shared address that the row's column 0 would have.
  DType dtype_;
};

}  // namespace arcweld::loss
