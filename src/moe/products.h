// The products over experts' rows that `grouped_linear` and `moe_mlp` are made of. Their arguments have been checked.
#pragma once

#include <optional>

#include "arcweld/activation.h"
#include "core/site.h"
#include "moe/gate_backward.h"
#include "moe/groups.h"
#include "moe/matrices.h"

namespace arcweld::moe {

// Writes the token of each row that a slot has, and its router's weight.
struct RowSources {
  Slots slots;
  Rows weights;
  int* tokens;
  float* row_weights;
};

// The experts' rows. With `sources`, row r is row `sources[r]` of the matrix: see `Products::gatherable`.
struct RoutedRows {
  TensorView matrix;
  const int* sources = nullptr;
};

// out[r] = x[r] * weight[e]^T + bias[e]. `out` is contiguous.
struct Projection {
  TensorView x;
  TensorView weight;
  std::optional<TensorView> bias{};
  MutableTensorView out;
  bool zeroes_unowned_rows = false;
};

// projected[r] = x[r] * gate_up[e]^T + bias[e], with zeros in unowned rows, and activated[r] = f(its gate) * its up.
// Only a projection that `Products::fuses` may leave `projected` out.
struct GatedProjection {
  TensorView x;
  TensorView gate_up;
  std::optional<TensorView> bias;
  GateKind kind;
  bool interleaved;
  std::optional<MutableTensorView> projected;
  MutableTensorView activated;
};

// `step`, with grad_out[r] * down[e] as its upstream, which is never stored. Only where `Products::fuses`.
struct GateProjectionBackward {
  TensorView grad_out;
  TensorView down;
  GateBackward step;
};

// out[e] = left[rows of e]^T * right[rows of e]. One of `out`'s last two strides is 1.
struct OuterSums {
  RoutedRows left;
  TensorView right;
  MutableTensorView out;
};

// out[e] = the sum of x[rows of e]. `out` is contiguous, and of any float type.
struct RowSums {
  TensorView x;
  MutableTensorView out;
  const float* weights = nullptr;  // A factor for each row, if not null.
};

// What every product of a call shares. They run one after another, so they share the scratch memory too.
struct Common {
  Groups groups;
  void* scratch;
};

// Chooses the kernel for each product.
class Products {
 public:
  Products(const Groups& groups, Device device, const Context& context, Arena& arena);

  void run(const Projection& product) const;
  void run(const GatedProjection& product) const;
  void run(const GateProjectionBackward& product) const;
  void run(const OuterSums& product) const;
  void run(const RowSums& sums) const;
  void run(const RowSources& list) const;

  // Whether a product by `weight` runs an activation of `inner` features, or its backward, as an epilogue.
  [[nodiscard]] bool fuses(const TensorView& weight, int inner, const std::optional<TensorView>& projected) const;

  // Tokens as a matrix, if an `OuterSums` into `out` can gather its rows.
  [[nodiscard]] std::optional<TensorView> gatherable(const TensorView& tokens, const TensorView& out) const;

  // Room for a copy of `rows`, if Hopper's kernels could then take a product by `weight` that they otherwise can't.
  [[nodiscard]] std::optional<MutableTensorView> take_aligned_twin(Arena& arena, const TensorView& rows,
                                                                   const TensorView& weight) const;

  [[nodiscard]] const Site& site() const { return site_; }

 private:
  [[nodiscard]] bool suits_hopper(const TensorView& tensor) const;
  [[nodiscard]] bool suits_hopper_either_way(const TensorView& weight) const;

  Site site_;
  Common common_;
};

// Unless it gathers, `OuterSums::out` has contiguous rows by now, and no result is empty.
size_t cpu_scratch_bytes(const Context& context);
void run_cpu(const Projection& product, const Common& common, const Context& context);
void run_cpu(const OuterSums& product, const Common& common, const Context& context);
void run_cpu(const RowSums& sums, const Common& common, const Context& context);

size_t gpu_scratch_bytes(const Groups& groups);
void run_cuda(const Projection& product, const Common& common, const Site& site);
void run_cuda(const OuterSums& product, const Common& common, const Site& site);
void run_cuda(const RowSums& sums, const Common& common, const Site& site);

void run_hopper(const Projection& product, const Common& common, const Site& site);
void run_hopper(const GatedProjection& product, const Common& common, const Site& site);
void run_hopper(const GateProjectionBackward& product, const Common& common, const Site& site);
void run_hopper(const OuterSums& product, const Common& common, const Site& site);
void run_hopper(const RowSources& list, const Site& site);

}  // namespace arcweld::moe
