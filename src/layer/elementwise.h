// A formula applied to each element of some tensors of one shape, whatever their strides.
#pragma once

#include <array>
#include <initializer_list>
#include <span>

#include "arcweld/tensor.h"
#include "core/site.h"
#include "layer/elementwise_math.h"

namespace arcweld::elementwise {

inline constexpr int kMostOperands = 6;

struct Operand {
  std::byte* data = nullptr;  // Null for one of two outputs that isn't wanted.
  DType dtype = DType::kFloat32;
};

struct Axis {
  int64_t size = 1;
  std::array<int64_t, kMostOperands> strides{};  // Each operand's, in bytes.
};

struct Problem {
  [[nodiscard]] int64_t elements() const;
  // The part whose indices along `axis` are the `count` from `first` on.
  [[nodiscard]] Problem slice(int axis, int64_t first, int64_t count) const;

  Formula formula;
  std::array<Operand, kMostOperands> operands{};
  // Ordered as the last output is in memory, innermost first, and merged where all operands' strides allow. So
  // contiguous tensors have one axis, and a row stride makes two. A row is a run along axis 0.
  std::array<Axis, kMaxRank> axes{};
  int rank = 1;
};

// `tensors` are the inputs and then the outputs, already checked. An activation's all have one type, and the first
// input of a sum has no later `DType` than the second.
void run(const Formula& formula, std::initializer_list<const TensorView*> tensors, const Context& context);

void run_cpu(const Problem& problem, const Context& context);
void run_cuda(const Problem& problem, const Site& site);

}  // namespace arcweld::elementwise
