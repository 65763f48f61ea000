// What dispatch and combine hand to their back ends. Outputs are contiguous.
#pragma once

#include "core/rows.h"
#include "core/site.h"
#include "moe/groups.h"

namespace arcweld::moe {

inline constexpr int kMostWidth = 1 << 24;

// `MoePlan` as kernels take it.
struct Slots {
  [[nodiscard]] ARCWELD_INLINE const int* of_token(int64_t token) const { return rows + token * per_token; }
  [[nodiscard]] ARCWELD_INLINE bool has_row(int row) const { return row >= 0 && row < groups.rows; }

  const int* rows;
  int tokens;
  int per_token;
  Groups groups;
};

// Checks the plan for a matrix of `num_rows` rows, and on the CPU its values too.
Slots checked_slots(Checks& check, const MoePlan& plan, int64_t num_rows);
// These two check a tensor against the plan's expert ids. The first fixes the sizes named "..." and "H".
void check_tokens(Checks& check, const TensorView& x, const MoePlan& plan);
void check_weights(Checks& check, const TensorView& weights, const MoePlan& plan);

// Copies each token to its rows.
struct Scatter {
  Slots slots;
  Rows x;
  void* out;
};

// Sums each token's rows. Weights without data are all 1.
struct Gather {
  Slots slots;
  Rows y;
  Rows weights;
  void* out;
};

// The gradients of a `Gather` with weights. Either may be null.
struct GatherBackward {
  Slots slots;
  Rows y;
  Rows weights;
  Rows grad_out;
  void* grad_y;
  void* grad_weights;
};

// On the CPU the plan fits.
void run_cpu(const Scatter& problem, const Context& context);
void run_cpu(const Gather& problem, const Context& context);
void run_cpu(const GatherBackward& problem, const Context& context);

void run_cuda(const Scatter& problem, const Site& site);
void run_cuda(const Gather& problem, const Site& site);
void run_cuda(const GatherBackward& problem, const Site& site);

}  // namespace arcweld::moe
