// The adapters' backward: argument checks.
#include "dense/thin_products.h"

#include "arcweld/dense/lora_backward.h"
#include "core/matrix_of.h"
#include "dense/operands.h"

namespace arcweld {
namespace {

using dense::ThinProducts;
using Adapters = std::vector<AdapterGradient>;

constexpr std::string_view kOfA = "adapters_backward_a";
constexpr std::string_view kOfB = "adapters_backward_b";

template <class T = const std::uint16_t>
Matrix<T> check_matrix(Checks& check, std::string_view name, const TensorView& matrix, Dim rows, Dim cols) {
  check.tensor(name, matrix).dtype({DType::kBFloat16}).shape({rows, cols});
  dense::check_packs(check, name, matrix);
  dense::check_sizes(check, name, matrix);
  return matrix_of<T>(matrix);
}

// The gradient of an `a` is stored transposed, has all of the wide matrix's columns, and has its scale already.
void check_blocks(Checks& check, const Adapters& adapters, ThinProducts& problem) {
  const bool is_of_a = problem.lora_b.data == nullptr;
  if (problem.wide.rows == 0) check.fail("there must be rows");
  check.at_most("the number of adapters", std::ssize(adapters), dense::kMostAdapters);
  int first_rank = 0;
  for (size_t index = 0; index < adapters.size(); ++index) {
    const auto& [first_row, rows, rank, scale, gradient] = adapters[index];
    if (rank < 0) check.fail("rank must be at least 0, but is ", rank);
    check.at_most("an adapter's rank", rank, problem.thin.cols - first_rank);
    ThinProducts::Block& block = problem.blocks[index];
    block = {.cols = problem.wide.cols, .first_rank = first_rank, .rank = static_cast<int>(rank), .gradient = {}};
    first_rank += block.rank;
    if (!is_of_a) {
      if (rows <= 0 || first_row < 0 || first_row % gemm::kPackSize != 0) {
        check.fail("an adapter's layer must have rows, from a multiple of 8 on, but has ", rows, " from ", first_row);
      }
      check.at_most("an adapter's first row", first_row, problem.wide.cols - rows);
      block.first_col = static_cast<int>(first_row);
      block.cols = static_cast<int>(rows);
      block.scale = static_cast<float>(scale);
    }
    if (!gradient) continue;
    check.tensor("gradient", *gradient)
        .floating()
        .shape({is_of_a ? block.rank : block.cols, is_of_a ? block.cols : block.rank});
    const AnyStrided<2> view(gradient->data(), gradient->dtype(), {gradient->strides()[0], gradient->strides()[1]});
    block.gradient = is_of_a ? view.transposed() : view;
  }
}

auto pass_of_b(const AdaptersUpstream& upstream, const Adapters& adapters, const MutableTensorView& grad_xa,
               const Context& context) {
  Checks check(kOfB);
  ThinProducts problem{.wide = check_matrix(check, "grad_out", upstream.grad_out, "M", "N"),
                       .thin = check_matrix(check, "xa", upstream.xa, "M", "R"),
                       .lora_b = check_matrix(check, "b", upstream.b, "N", "R"),
                       .grad_xa = check_matrix<std::uint16_t>(check, "grad_xa", grad_xa, "M", "R")};
  check_blocks(check, adapters, problem);
  return dense::pass_of(problem, hopper_site(check, grad_xa.device(), context));
}

auto pass_of_a(const TensorView& x, const Adapters& adapters, const TensorView& grad_xa, const Context& context) {
  Checks check(kOfA);
  ThinProducts problem{.wide = check_matrix(check, "x", x, "M", "K"),
                       .thin = check_matrix(check, "grad_xa", grad_xa, "M", "R")};
  check_blocks(check, adapters, problem);
  return dense::pass_of(problem, hopper_site(check, x.device(), context));
}

}  // namespace

void adapters_backward_b(const AdaptersUpstream& upstream, const Adapters& adapters, const MutableTensorView& grad_xa,
                         const Context& context) {
  Arena::run(kOfB, context.workspace, pass_of_b(upstream, adapters, grad_xa, context));
}

size_t adapters_backward_b_workspace_bytes(const AdaptersUpstream& upstream, const Adapters& adapters,
                                           const MutableTensorView& grad_xa, const Context& context) {
  return Arena::measure(pass_of_b(upstream, adapters, grad_xa, context));
}

void adapters_backward_a(const TensorView& x, const Adapters& adapters, const TensorView& grad_xa,
                         const Context& context) {
  Arena::run(kOfA, context.workspace, pass_of_a(x, adapters, grad_xa, context));
}

size_t adapters_backward_a_workspace_bytes(const TensorView& x, const Adapters& adapters, const TensorView& grad_xa,
                                           const Context& context) {
  return Arena::measure(pass_of_a(x, adapters, grad_xa, context));
}

}  // namespace arcweld
