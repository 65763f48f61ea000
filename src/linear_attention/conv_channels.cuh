// A GPU thread's eight channels of the convolution's tensors: the `Io` of conv_walk.h.
#pragma once

#include "layer/norm_packs.cuh"
#include "linear_attention/conv_walk.h"

namespace arcweld::conv {

using norm::General;
using norm::kPackSize;
using norm::Pack;

// All four taps, on evenly spaced rows of whole and aligned packs of bfloat16. Other calls get the same bits from the
// `General` kernels.
using Usual = norm::Plain<DType::kBFloat16>;

template <class... Inputs>
bool is_usual(const Problem& problem, const Output& output, const Inputs&... inputs) {
  return problem.first_tap == 0 && ((inputs.rank <= 1) && ...) && norm::are_plain(DType::kBFloat16, output, inputs...);
}

inline constexpr int kThreads = 128;

// A burst is longer than the window, so that no input has to move to another register at its end.
inline constexpr int kBurstRows = 4;

// The rows that a thread has in flight. With the blocks that fit, a multiprocessor has 64 KiB.
inline constexpr int kDepth = 8;

// The 16-byte pieces of one row's slot.
inline int pieces_of(const Forward& pass) { return norm::pieces_of(pass.x.dtype); }
inline int pieces_of(const Backward& pass) {
  return norm::pieces_of(pass.x.dtype) + norm::pieces_of(pass.grad_out.dtype);
}

// Under a branch, the compiler would work out the ring's address anew for each copy.
ARCWELD_DEVICE void copy_async_16_if(bool is_wanted, uint32_t shared, const void* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(shared),
      "l"(global), "r"(static_cast<int>(is_wanted))
      : "memory");
}

// Rows come through a ring of slots in shared memory that no other thread touches. So they need no barrier, and the
// bytes in flight cost no registers. Pieces are laid out as [slot][x's, then grad_out's][thread].
template <class Pass, class Layout>
class Channels {
 public:
  using Pack = norm::Pack;
  static constexpr int kBurst = std::is_same_v<Layout, General> ? 1 : kBurstRows;

  ARCWELD_DEVICE Channels(const Pass& pass, int first) : pass_(pass), first_(first), count_(pass.channels - first) {}

  template <class Visit>
  ARCWELD_DEVICE void for_each_lane(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) visit(i);
  }

  [[nodiscard]] ARCWELD_DEVICE int first_tap() const { return kIsUsual ? 0 : pass_.first_tap; }

  // States and parameters are seldom touched, and may have any layout.
  [[nodiscard]] ARCWELD_DEVICE Pack load(const Rows& rows, int64_t row) const {
    if (rows.data == nullptr) return {};
    const std::byte* first = norm::element_at(rows.data, rows.dtype, rows.offset(row) + first_ * rows.column_stride);
    if (rows.column_stride == 1 && General::is_vector(first, count_)) {
      return norm::read_pack(reinterpret_cast<const uint4*>(first), 1, rows.dtype);
    }
    return norm::gather_pack(first, rows.dtype, rows.column_stride, count_);
  }

  ARCWELD_DEVICE void store(const Pack& pack, const Output& output, int64_t row) const {
    norm::store_pack<General>(pack, output, norm::start_of<General>(output, row, pass_.channels), first_, count_);
  }

  ARCWELD_DEVICE void put(const Pack& pack, const Output& output, int row) const {
    if constexpr (kIsUsual) {
      auto* first = static_cast<gpu::BFloat16*>(output.data) + first_ + int64_t{row} * pass_.channels;
      norm::write_pack(pack, reinterpret_cast<uint4*>(first), 1, DType::kBFloat16);
    } else {
      store(pack, output, row);
    }
  }

  // Asks L2 for the rows that `start` will most likely want.
  ARCWELD_DEVICE void prefetch(const Run& run) const {
    const int end = kIsUsual && first_ % kLineChannels == 0 ? min(run.first - kHistory + kDepth, run.end) : 0;
#pragma unroll 1
    for (int row = max(run.first - kHistory, 0); row < end; ++row) {
      gpu::prefetch_line(usual_address(pass_.x, row));
      if constexpr (kIsBackward) gpu::prefetch_line(usual_address(pass_.grad_out, row));
    }
  }

  ARCWELD_DEVICE void start(const Stream& stream) {
    end_ = stream.end;
    next_x_ = usual_address(pass_.x, stream.first);
    if constexpr (kIsBackward) next_dy_ = usual_address(pass_.grad_out, stream.first);
#pragma unroll 1
    for (int row = stream.first; row < stream.first + kDepth; ++row) request(row, slot(row));
  }

  ARCWELD_DEVICE void take(int row, Pack& x) {
    gpu::await_copies<kDepth - 1>();
    x = read(pass_.x, slot(row));
    request(row + kDepth, slot(row));
  }

  ARCWELD_DEVICE void take(int row, Pack& x, Pack& dy) {
    gpu::await_copies<kDepth - 1>();
    x = read(pass_.x, slot(row));
    dy = read(pass_.grad_out, slot(row) + room_for(pass_.x));
    request(row + kDepth, slot(row));
  }

  [[nodiscard]] ARCWELD_DEVICE Filter<Pack> filter() const {
    Filter<Pack> filter{.taps = {}, .bias = load(pass_.bias, 0)};
    const Rows& weight = pass_.weight;
    const std::byte* first = norm::element_at(weight.data, weight.dtype, first_ * weight.column_stride);
    const bool is_dense = first_tap() == 0 && weight.strides[0] == 1 && weight.column_stride == kTaps;
    if (is_dense && General::is_vector(first, count_)) {
#pragma unroll
      for (int p = 0; p < kTaps; ++p) {
        const auto* pieces = reinterpret_cast<const uint4*>(first) + int64_t{p} * norm::pieces_of(weight.dtype);
        const Pack pack = norm::read_pack(pieces, 1, weight.dtype);
        for_each_lane([&](int i) { filter.taps[i % kTaps][(p * kPackSize + i) / kTaps] = pack[i]; });
      }
      return filter;
    }
    // Each tap enters at the last place, and the later ones move it down to its own.
#pragma unroll 1
    for (int row = 0; row < pass_.width(); ++row) {
#pragma unroll
      for (int tap = 0; tap < kHistory; ++tap) filter.taps[tap] = filter.taps[tap + 1];
      filter.taps[kHistory] = load(weight, row);
    }
    return filter;
  }

 private:
  static constexpr bool kIsUsual = !std::is_same_v<Layout, General>;
  static constexpr bool kIsBackward = std::is_same_v<Pass, Backward>;
  static constexpr int kLineChannels = 64;

  [[nodiscard]] ARCWELD_DEVICE const gpu::BFloat16* usual_address(const Rows& rows, int row) const {
    return static_cast<const gpu::BFloat16*>(rows.data) + first_ + row * rows.strides[0];
  }

  ARCWELD_DEVICE static int room_for(const Rows& rows) { return norm::pieces_of(Layout::dtype(rows.dtype)) * kThreads; }

  ARCWELD_DEVICE static Pack read(const Rows& rows, const uint4* pieces) {
    return norm::read_pack(pieces, kThreads, Layout::dtype(rows.dtype));
  }

  [[nodiscard]] ARCWELD_DEVICE uint4* slot(int row) const {
    int room = room_for(pass_.x);
    if constexpr (kIsBackward) room += room_for(pass_.grad_out);
    const int piece = (row & (kDepth - 1)) * room + gpu::thread_index();
    return &gpu::dynamic_shared<uint4>() + piece;
  }

  // A row past the end makes an empty group, so that the oldest of those pending is always the next row.
  ARCWELD_DEVICE void request(int row, uint4* pieces) {
    stage(pass_.x, row, next_x_, pieces);
    if constexpr (kIsBackward) stage(pass_.grad_out, row, next_dy_, pieces + room_for(pass_.x));
    gpu::commit_copies();
  }

  ARCWELD_DEVICE void stage(const Rows& rows, int row, const gpu::BFloat16*& next, uint4* pieces) const {
    if constexpr (kIsUsual) {
      copy_async_16_if(row < end_, gpu::shared_address(pieces), next);
      next += rows.strides[0];
    } else if (row < end_) {
      const std::byte* start = norm::element_at(rows.data, rows.dtype, rows.offset(row));
      norm::stage_pack<General>(rows, start, first_, count_, pieces, kThreads);
    }
  }

  const Pass& pass_;
  int first_;
  int count_;  // The channels from the first on, which may be more than eight.
  int end_ = 0;
  // In the usual layout, where the next row to request lies.
  const gpu::BFloat16* next_x_ = nullptr;
  const gpu::BFloat16* next_dy_ = nullptr;
};

}  // namespace arcweld::conv
