// From dz to the head's gradients, for any objective.
//
// dz comes in slabs, which are cut along the vocabulary. Each finishes its rows of the weight's gradient in one write,
// and only the smaller gradient of the hidden states is summed across slabs, in fp32.
#pragma once

#include <algorithm>

#include "head/live_tokens.cuh"

namespace arcweld::head {

// Some columns of dz times `LiveSummary::dz_scale`, by packed row, in the inputs' type. The padding rows hold zeros.
struct Slab {
  static constexpr int kColumnStep = 64;  // It divides `first` and `pitch`, so that rows start on cache lines.

  int first;
  int cols;
  void* dz;
  int pitch;
  Matrix<float> bias_terms{};  // dz before rounding, summed over groups of rows. Null unless the bias needs it.

  template <class T>
  [[nodiscard]] Matrix<T> matrix(int rows) const {
    return {static_cast<T*>(dz), rows, cols, pitch};
  }
};

// grad_hidden[token] = gradient_factor * its row's factor, if any, * the sum of its row in each part of `totals`, or 0.
void unpack_hidden_gradient(const gpu::Stream& stream, const LiveTokens& live, const Matrix<float>& totals,
                            const float* row_factors, int width, const Gradient& gradient);

void sum_bias_gradient(const gpu::Stream& stream, const LiveTokens& live, const Slab& slab, const Gradients& gradients);

template <class Kernels>
class GradientProducts {
 public:
  // With room for the widest slab within the memory bound. The caller needs `other_bytes` more for each of its entries.
  GradientProducts(const Operands& head, const Gradients& gradients, LiveTokens& live, Arena& arena,
                   int other_bytes = 0)
      : GradientProducts(head, gradients, live, arena, widest_slab(head, other_bytes, 0), WithoutRoom{}) {
    const int64_t spare_rows = std::max(hidden_totals_.rows - head.tokens, 0);
    room_.cols = widest_slab(head, other_bytes, spare_rows * hidden_totals_.cols * int64_t{sizeof(float)});
    room_.pitch = round_up(room_.cols, Slab::kColumnStep);
    room_.dz = arena.take<std::byte>(size_of(head.hidden.dtype) * head.tokens * room_.pitch);
    if (gradients.bias.is_wanted()) {
      room_.bias_terms = Matrix<float>::take(arena, LiveTokens::bias_term_rows(head.tokens), room_.pitch);
    }
  }

  // For a caller who has dz elsewhere, in slabs of `slab_cols`.
  struct WithoutRoom {};
  GradientProducts(const Operands& head, const Gradients& gradients, LiveTokens& live, Arena& arena, int slab_cols,
                   WithoutRoom /*tag*/)
      : head_(head), gradients_(gradients), live_(live), room_{0, slab_cols, nullptr, 0} {
    // The hidden states' gradient has few tiles, each as deep as a slab. The last ones' splits take from its memory.
    constexpr int64_t kMostSpareBytes = 48 * kMiB;
    const int pitch = PackedHidden::pitch_for(head.width);
    const auto spare_rows = static_cast<int>(kMostSpareBytes / (int64_t{sizeof(float)} * std::max(pitch, 1)));
    const bool is_wanted = gradients.hidden.is_wanted();
    live.hidden_split =
        gemm::SplitK::plan<Mainloop>(head.device, head.tokens, head.width, slab_cols, is_wanted ? spare_rows : 0);
    if (is_wanted) hidden_totals_ = Matrix<float>::take(arena, live.hidden_split.stacked_rows, pitch);
  }

  [[nodiscard]] int slab_pitch() const { return room_.pitch; }

  // `make_dz(slab)` fills each slab in turn, or points it elsewhere. `hidden` is read only for the weight's gradient.
  // With `row_factors`, dz is the slab's rows times those, and `hidden` holds them already.
  template <class MakeDz>
  void run(const gpu::Stream& stream, const PackedHidden& hidden, const MakeDz& make_dz,
           const float* row_factors = nullptr) const {
    gradients_.zero_padding(head_, [&](void* memory, size_t bytes) { stream.zero(memory, bytes); });
    if (head_.vocab == 0) stream.zero(hidden_totals_.data, sizeof(float) * hidden_totals_.rows * hidden_totals_.cols);
    for (int first = 0; first < head_.vocab; first += room_.cols) {
      Slab slab = room_;
      slab.first = first;
      slab.cols = std::min(room_.cols, head_.vocab - first);
      make_dz(slab);
      multiply(stream, slab, hidden);
      if (gradients_.bias.is_wanted()) sum_bias_gradient(stream, live_, slab, gradients_);
    }
    if (gradients_.hidden.is_wanted()) {
      unpack_hidden_gradient(stream, live_, hidden_totals_, row_factors, head_.width, gradients_.hidden);
    }
  }

 private:
  using Mainloop = Kernels::GradientMainloop;

  // Within what `taken_bytes` leave of the bound, and trimmed so that the weight's gradient fills whole waves.
  static int widest_slab(const Operands& head, int other_bytes, int64_t taken_bytes) {
    constexpr int64_t kBytesPerToken = (16 << 10) - 96;  // The rest of 16 KiB, and of 160 MiB, is per-token data.
    const int64_t tokens = std::max(head.tokens, 1);
    const int64_t bias_rows = head.bias.data != nullptr ? LiveTokens::bias_term_rows(head.tokens) : 0;
    const int64_t column_bytes =
        tokens * (size_of(head.hidden.dtype) + other_bytes) + bias_rows * int64_t{sizeof(float)};
    const int64_t widest = (std::max(159 * kMiB, tokens * kBytesPerToken) - taken_bytes) / column_bytes;
    if (widest >= round_up(head.vocab, Slab::kColumnStep)) return head.vocab;

    const int64_t workers = Mainloop::workers(head.device);
    const int64_t tiles_across = std::max(1, ceil_div(head.width, Mainloop::kTileN));
    const int64_t waves = widest / Mainloop::kTileM * tiles_across / workers;
    const int64_t tiles_down = waves > 0 ? waves * workers / tiles_across : widest / Mainloop::kTileM;
    return static_cast<int>(std::max<int64_t>(tiles_down, 1) * Mainloop::kTileM);
  }

  // In gradient_launches.cuh, which is compiled once for each back end.
  void multiply(const gpu::Stream& stream, const Slab& slab, const PackedHidden& hidden) const;

  const Operands& head_;
  const Gradients& gradients_;
  const LiveTokens& live_;
  Slab room_;
  Matrix<float> hidden_totals_;
};

}  // namespace arcweld::head
