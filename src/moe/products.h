// The products over experts' rows that `grouped_linear` and `moe_mlp` are made of. Their arguments have been checked.
#pragma once

#include <optional>

#include "arcweld/activation.h"
#include "core/site.h"
#include "moe/groups.h"
#include "moe/matrices.h"

namespace arcweld::moe {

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

// out[e] = left[rows of e]^T * right[rows of e]. One of `out`'s last two strides is 1.
struct OuterSums {
  TensorView left;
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
  void run(const OuterSums& product) const;
  void run(const RowSums& sums) const;

  // Whether a projection of aligned rows by `gate_up` applies the activation itself.
  [[nodiscard]] bool fuses(const TensorView& gate_up) const;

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

// `OuterSums::out` has contiguous rows by now, and no result is empty.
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
void run_hopper(const OuterSums& product, const Common& common, const Site& site);

}  // namespace arcweld::moe
