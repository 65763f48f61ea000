// What the convolution hands to its back ends. An absent tensor has null data.
#pragma once

#include "core/arena.h"
#include "core/indices.h"
#include "core/rows.h"
#include "core/site.h"
#include "layer/norm.h"

namespace arcweld::conv {

using norm::Output;

// A narrower convolution has the last of these taps.
inline constexpr int kTaps = 4;
inline constexpr int kHistory = kTaps - 1;

// Rows are the B * T tokens, and sequence n has those from `bound(n)` up to `bound(n + 1)`.
struct Sequences {
  [[nodiscard]] ARCWELD_INLINE int bound(int index) const {
    return bounds.is_given() ? static_cast<int>(bounds[index]) : index * length;
  }

  // The first sequence that ends at `row` or later, or else `count`.
  [[nodiscard]] ARCWELD_INLINE int first_to_reach(int row) const {
    if (!bounds.is_given()) return row == 0 ? 0 : (row - 1) / length;
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (bound(middle + 1) < row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  Indices bounds;
  int count;
  int length;  // T.
  int rows;
};

struct Problem {
  [[nodiscard]] ARCWELD_INLINE int width() const { return kTaps - first_tap; }

  // The row of a state that has the input which lies `tap` places into a full history.
  [[nodiscard]] ARCWELD_INLINE int64_t state_row(int sequence, int tap) const {
    return int64_t{sequence} * (kHistory - first_tap) + (tap - first_tap);
  }

  Sequences sequences;
  int channels;
  int first_tap;
  bool has_silu;
  Rows x;
  Rows weight;  // One row for each of its W taps.
  Rows bias;
  Rows initial_state;
};

struct Forward : Problem {
  Output out;
  Output state;
};

struct Backward : Problem {
  Rows grad_out;
  Rows grad_state;
  Output grad_x;
  Output grad_weight;
  Output grad_bias;
  Output grad_initial_state;
};

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);

void run_cuda(const Forward& pass, Arena& arena, const Site& site);
void run_cuda(const Backward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::conv
