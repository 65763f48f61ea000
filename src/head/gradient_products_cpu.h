// From dz to the head's gradients on the CPU, for any objective.
#pragma once

#include <functional>

#include "head/slab_walk.h"

namespace arcweld::head {

class CpuGradientProducts {
 public:
  CpuGradientProducts(const Operands& head, const Gradients& gradients, SlabWalk& walk, Arena& arena);

  // `make_dz(dz, first_col)` fills a slab, by the walk's tokens, once the walk has loaded it. Spare rows follow it.
  void run(const std::function<void(const Matrix<float>& dz, int first_col)>& make_dz) const;

 private:
  void add_hidden_gradient(const Matrix<float>& dz, int first_col) const;
  void store_hidden_gradient() const;
  void store_weight_gradient(const Matrix<float>& dz, int first_col) const;
  void store_bias_gradient(const Matrix<float>& dz, int first_col) const;
  // Writes or adds `count` values of the weight's or the bias's gradient, from its element `first` on.
  void store(const float* values, int count, const Gradient& gradient, int64_t first) const;

  const Operands& head_;
  const Gradients& gradients_;
  SlabWalk& walk_;
  BlockScratch scratch_;
  Matrix<float> slab_;
  Matrix<float> hidden_totals_;
};

}  // namespace arcweld::head
