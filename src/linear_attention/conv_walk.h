// The convolution's arithmetic and its walk along the sequences, for host and device alike.
//
// A worker owns some adjacent channels of a run of rows. It streams through them once, with the last inputs in a
// window. It starts three rows early to fill that, and backward ends three late, for the rows that saw its last inputs.
//
// `Io` is a back end's access to the worker's channels, as a `Pack` of floats:
//
//   for_each_lane(visit)           Calls `visit(i)` for each channel.
//   first_tap()                    The problem's, as a constant if it is known.
//   load(rows, row)                Any row of any input, or 0 if that is absent.
//   store(pack, output, row)       Likewise.
//   take(row, x[, dy])             The next row of the `Stream`: of x, and in backward of its upstream gradient.
//   put(pack, output, row)         `store`, for the result that is shaped like x.
//   kBurst                         If it is above 1, the walk unrolls so many rows wherever they meet no edge.
#pragma once

#include <algorithm>

#include "core/activation.h"
#include "linear_attention/conv.h"

// The first keeps the next loop as it is written. A GPU would get many copies of its long body.
#ifdef __CUDA_ARCH__
#define ARCWELD_ROLLED _Pragma("unroll 1")
#define ARCWELD_UNROLLED _Pragma("unroll")
#else
#define ARCWELD_ROLLED
#define ARCWELD_UNROLLED
#endif

namespace arcweld::conv {

// The rows whose results are a worker's. So are the states at the bounds that lie just before those rows, and the last
// run has those at the very end too.
struct Run {
  static ARCWELD_INLINE Run of(int index, int length, int rows) {
    const int first = index * length;
    const bool is_last = rows - first <= length;
    return {first, is_last ? rows : first + length, is_last};
  }

  [[nodiscard]] ARCWELD_INLINE bool has_row(int row) const { return first <= row && row < end; }
  [[nodiscard]] ARCWELD_INLINE bool has_bound(int bound) const { return first <= bound && (bound < end || is_last); }

  int first;
  int end;
  bool is_last;
};

// Even with no rows there is one, for the states.
ARCWELD_INLINE int count_runs(int rows, int length) { return rows == 0 ? 1 : ceil_div(rows, length); }

// A sequence, as a worker meets it.
struct Span {
  int index;
  int begin;
  int end;
};

template <class Pack>
struct Filter {
  Pack taps[kTaps];  // Only those from `first_tap` on are used, so that no infinity is multiplied by a 0 of ours.
  Pack bias;
};

// The inputs before the current one, the oldest first.
template <class Io>
class Window {
 public:
  using Pack = Io::Pack;

  ARCWELD_INLINE const Pack& operator[](int tap) const { return inputs_[tap]; }

  ARCWELD_INLINE void push(const Io& io, const Pack& x) {
    io.for_each_lane([&](int i) {
      inputs_[0][i] = inputs_[1][i];
      inputs_[1][i] = inputs_[2][i];
      inputs_[2][i] = x[i];
    });
  }

  // A worker that joins a sequence midway pushes this out again before it needs the window.
  ARCWELD_INLINE void open(const Io& io, const Problem& problem, int sequence) {
    ARCWELD_ROLLED
    for (int tap = 0; tap < kHistory; ++tap) {
      push(io, tap < io.first_tap() ? Pack{} : io.load(problem.initial_state, problem.state_row(sequence, tap)));
    }
  }

  // Before the activation.
  [[nodiscard]] ARCWELD_INLINE float convolve(const Filter<Pack>& filter, int first_tap, const Pack& x, int i) const {
    float sum = filter.bias[i];
    if (first_tap <= 0) sum = fmaf(filter.taps[0][i], inputs_[0][i], sum);
    if (first_tap <= 1) sum = fmaf(filter.taps[1][i], inputs_[1][i], sum);
    return fmaf(filter.taps[3][i], x[i], fmaf(filter.taps[2][i], inputs_[2][i], sum));
  }

 private:
  Pack inputs_[kHistory] = {};
};

template <class Io>
class ForwardWorker {
 public:
  using Pack = Io::Pack;
  static constexpr int kRowsAfter = 0;
  static constexpr int kBurst = Io::kBurst;

  ARCWELD_INLINE ForwardWorker(const Forward& pass, const Filter<Pack>& filter, Io& io, const Run& run)
      : pass_(pass), filter_(filter), io_(io), run_(run) {}

  [[nodiscard]] ARCWELD_INLINE bool has_inner_rows() const { return pass_.has_silu; }

  ARCWELD_INLINE void clear(int row) const { io_.put(Pack{}, pass_.out, row); }
  ARCWELD_INLINE void open(const Span& span) { window_.open(io_, pass_, span.index); }

  template <bool kIsInner>
  ARCWELD_INLINE void step(const Span& /*span*/, int row) {
    Pack x;
    Pack out;
    io_.take(row, x);
    io_.for_each_lane([&](int i) { out[i] = window_.convolve(filter_, io_.first_tap(), x, i); });
    if (kIsInner || pass_.has_silu) io_.for_each_lane([&](int i) { out[i] = silu(out[i]); });
    if (kIsInner || row >= run_.first) io_.put(out, pass_.out, row);
    window_.push(io_, x);
  }

  ARCWELD_INLINE void close(const Span& span) {
    if (pass_.state.data == nullptr || !run_.has_bound(span.end)) return;
    ARCWELD_ROLLED
    for (int tap = 0; tap < kHistory; ++tap) {
      if (tap >= io_.first_tap()) io_.store(window_[0], pass_.state, pass_.state_row(span.index, tap));
      window_.push(io_, Pack{});
    }
  }

 private:
  const Forward& pass_;
  const Filter<Pack>& filter_;
  Io& io_;
  Run run_;
  Window<Io> window_;
};

template <class Io>
class BackwardWorker {
 public:
  using Pack = Io::Pack;
  static constexpr int kRowsAfter = kHistory;
  static constexpr int kBurst = Io::kBurst;

  ARCWELD_INLINE BackwardWorker(const Backward& pass, const Filter<Pack>& filter, Io& io, const Run& run)
      : pass_(pass), filter_(filter), io_(io), run_(run) {}

  // The run's share of the parameters' gradients.
  [[nodiscard]] ARCWELD_INLINE const Filter<Pack>& share() const { return share_; }

  [[nodiscard]] ARCWELD_INLINE bool has_inner_rows() const { return pass_.has_silu && pass_.grad_x.data != nullptr; }

  ARCWELD_INLINE void clear(int row) const {
    if (pass_.grad_x.data != nullptr) io_.put(Pack{}, pass_.grad_x, row);
  }

  ARCWELD_INLINE void open(const Span& span) { window_.open(io_, pass_, span.index); }

  template <bool kIsInner>
  ARCWELD_INLINE void step(const Span& span, int row) {
    Pack x;
    Pack dz;
    io_.take(row, x, dz);
    const int first_tap = io_.first_tap();
    if (kIsInner || pass_.has_silu) {
      io_.for_each_lane(
          [&](int i) { dz[i] *= activation_slope<Activation::kSilu>(window_.convolve(filter_, first_tap, x, i)); });
    }
    if (kIsInner || run_.has_row(row)) {
      io_.for_each_lane([&](int i) {
        for (int tap = 0; tap < kHistory; ++tap)
          share_.taps[tap][i] = fmaf(dz[i], window_[tap][i], share_.taps[tap][i]);
        share_.taps[kHistory][i] = fmaf(dz[i], x[i], share_.taps[kHistory][i]);
        share_.bias[i] += dz[i];
      });
    }
    // The oldest input gets its last term. A window that isn't full yet gives terms only to rows before the run.
    Pack oldest;
    io_.for_each_lane([&](int i) {
      oldest[i] = first_tap <= 0 ? fmaf(filter_.taps[0][i], dz[i], pending_[0][i]) : pending_[0][i];
      pending_[0][i] = first_tap <= 1 ? fmaf(filter_.taps[1][i], dz[i], pending_[1][i]) : pending_[1][i];
      pending_[1][i] = fmaf(filter_.taps[2][i], dz[i], pending_[2][i]);
      pending_[2][i] = filter_.taps[3][i] * dz[i];
    });
    if constexpr (kIsInner) {
      io_.put(oldest, pass_.grad_x, row - kHistory);
    } else {
      emit(oldest, span, row - kHistory);
    }
    window_.push(io_, x);
  }

  // The inputs in the window are the last state. This leaves `pending_` at 0 for the next sequence.
  ARCWELD_INLINE void close(const Span& span) {
    ARCWELD_ROLLED
    for (int tap = 0; tap < kHistory; ++tap) {
      Pack oldest = tap < io_.first_tap() ? Pack{} : io_.load(pass_.grad_state, pass_.state_row(span.index, tap));
      io_.for_each_lane([&](int i) {
        oldest[i] += pending_[0][i];
        pending_[0][i] = pending_[1][i];
        pending_[1][i] = pending_[2][i];
        pending_[2][i] = 0;
      });
      emit(oldest, span, span.end - kHistory + tap);
    }
  }

 private:
  // The gradient of the input at `row`. Before the sequence's start, that is in its initial state.
  ARCWELD_INLINE void emit(const Pack& gradient, const Span& span, int row) const {
    if (row >= span.begin) {
      if (pass_.grad_x.data != nullptr && run_.has_row(row)) io_.put(gradient, pass_.grad_x, row);
      return;
    }
    const int tap = row - span.begin + kHistory;
    if (pass_.grad_initial_state.data != nullptr && tap >= io_.first_tap() && run_.has_bound(span.begin)) {
      io_.store(gradient, pass_.grad_initial_state, pass_.state_row(span.index, tap));
    }
  }

  const Backward& pass_;
  const Filter<Pack>& filter_;
  Io& io_;
  Run run_;
  Window<Io> window_;
  Pack pending_[kHistory] = {};  // The window's gradient so far.
  Filter<Pack> share_ = {};
};

// The rows that a worker streams through: those of its run and round it that are in some sequence.
struct Stream {
  int first;
  int end;
};

// The bounds must be good.
template <class Worker>
ARCWELD_INLINE Stream stream_of(const Sequences& sequences, const Run& run) {
  return {std::max(run.first - kHistory, sequences.bound(0)),
          std::min(run.end + Worker::kRowsAfter, sequences.bound(sequences.count))};
}

// Takes a sequence's rows up to `end`. An inner row has SiLU, is the run's own, and finishes a result that is too. So a
// burst of them has no branch, and its window moves on by renaming registers.
template <class Worker>
ARCWELD_INLINE void advance(Worker& worker, const Run& run, const Span& span, int& row, int end) {
  constexpr int kBurst = Worker::kBurst;
  ARCWELD_ROLLED
  for (; row < end; ++row) {
    if constexpr (kBurst > 1) {
      if (worker.has_inner_rows() && row % kBurst == 0 && row >= std::max(run.first, span.begin) + Worker::kRowsAfter) {
        ARCWELD_ROLLED
        for (const int last = std::min(end, run.end) - kBurst; row <= last; row += kBurst) {
          ARCWELD_UNROLLED
          for (int i = 0; i < kBurst; ++i) worker.template step<true>(span, (row & -kBurst) + i);
        }
        if (row == end) return;
      }
    }
    worker.template step<false>(span, row);
  }
}

template <class Worker>
ARCWELD_INLINE void walk(Worker& worker, const Sequences& sequences, const Run& run, const Stream& stream) {
  int row = stream.first;
  ARCWELD_ROLLED
  for (int index = sequences.first_to_reach(row); index < sequences.count; ++index) {
    const Span span{index, sequences.bound(index), sequences.bound(index + 1)};
    if (span.begin > stream.end) break;
    worker.open(span);
    advance(worker, run, span, row, std::min(span.end, stream.end));
    if (span.end > stream.end) break;
    worker.close(span);
  }
  ARCWELD_ROLLED
  for (row = run.first; row < std::min(run.end, stream.first); ++row) worker.clear(row);
  ARCWELD_ROLLED
  for (row = std::max(run.first, stream.end); row < run.end; ++row) worker.clear(row);
}

}  // namespace arcweld::conv
