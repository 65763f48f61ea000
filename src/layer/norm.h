// What the norms hand to their back ends. An absent tensor has null data.
#pragma once

#include "core/arena.h"
#include "core/rows.h"
#include "core/site.h"

namespace arcweld::norm {

// Contiguous.
struct Output {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

struct Problem {
  Rows x;
  Rows weight;
  float weight_offset;  // Added to the weight, which counts as 0 if it is absent.
  float eps;
  float inverse_width;
  bool is_centered;  // LayerNorm.
};

struct Forward : Problem {
  Rows residual;  // Only RMSNorm has one.
  Rows bias;      // Only LayerNorm.
  Output out;
  Output summed;
};

struct Backward : Problem {
  Rows grad_out;
  Rows grad_summed;  // Only RMSNorm.
  Output grad_x;
  Output grad_residual;  // The same values as `grad_x`.
  Output grad_weight;
  Output grad_bias;
};

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);

void run_cuda(const Forward& pass, Arena& arena, const Site& site);
void run_cuda(const Backward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::norm
