// What the norms hand to their back ends. An absent tensor has null data.
#pragma once

#include <type_traits>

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

// RMSNorm times SiLU(gate). It has no residual.
struct GatedForward : Forward {
  Rows gate;
};

struct GatedBackward : Backward {
  Rows gate;
  Output grad_gate;
};

template <class Pass>
inline constexpr bool kIsGated = std::is_same_v<Pass, GatedForward> || std::is_same_v<Pass, GatedBackward>;

// The one more tensor like x that a pass may read, and that backward may write.
ARCWELD_INLINE const Rows& side_input(const Forward& pass) { return pass.residual; }
ARCWELD_INLINE const Rows& side_input(const GatedForward& pass) { return pass.gate; }
ARCWELD_INLINE const Rows& side_input(const Backward& pass) { return pass.grad_summed; }
ARCWELD_INLINE const Rows& side_input(const GatedBackward& pass) { return pass.gate; }
ARCWELD_INLINE const Output& side_output(const Backward& pass) { return pass.grad_residual; }
ARCWELD_INLINE const Output& side_output(const GatedBackward& pass) { return pass.grad_gate; }

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);
void run_cpu(const GatedForward& pass, Arena& arena, const Context& context);
void run_cpu(const GatedBackward& pass, Arena& arena, const Context& context);

void run_cuda(const Forward& pass, Arena& arena, const Site& site);
void run_cuda(const Backward& pass, Arena& arena, const Site& site);
void run_cuda(const GatedForward& pass, Arena& arena, const Site& site);
void run_cuda(const GatedBackward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::norm
