// What dispatch and combine hand to their back ends. Outputs are contiguous.
#pragma once

#include "arcweld/context.h"
#include "core/rows.h"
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

void run_cuda(const Scatter& problem, Device device, const Context& context, bool dependent_launch);
void run_cuda(const Gather& problem, Device device, const Context& context, bool dependent_launch);
void run_cuda(const GatherBackward& problem, Device device, const Context& context, bool dependent_launch);

}  // namespace arcweld::moe
