// Quantisation to FP8: argument checks.
#include "dense/quantize.h"

#include "core/activation_check.h"
#include "core/matrix_of.h"
#include "dense/operands.h"
#include "dense/problems.h"

namespace arcweld {
namespace {

using dense::check_bytes;
using dense::check_scales;
using dense::kFp8PackSize;

constexpr std::string_view kColumns = "fp8_quantize_columns";
constexpr std::string_view kGate = "fp8_gate_backward";

dense::Source check_source(Checks& check, std::string_view name, const TensorView& x, Dim rows, Dim cols = "K") {
  check.tensor(name, x).floating().shape({rows, cols});
  dense::check_packs(check, name, x);
  dense::check_sizes(check, name, x);
  return {matrix_of<const void>(x), x.dtype()};
}

dense::Quantized check_upright(Checks& check, const Fp8Matrix& out, int rows) {
  return {check_bytes(check, "values", out.values, rows, "K"), check_scales(check, "scales", out.scales, rows)};
}

Matrix<std::uint8_t> check_transposed(Checks& check, const MutableTensorView& out, int rows) {
  const auto bytes = check_bytes(check, "the transposed values", out, "K", "P");
  if (rows == 0) check.fail("the matrix must have rows");
  if (bytes.rows % kFp8PackSize != 0) check.fail("K must be a multiple of ", kFp8PackSize, ", but is ", bytes.rows);
  check.at_most("the number of rows", rows, bytes.cols);
  return bytes;
}

dense::Quantized check_columns(Checks& check, const Fp8Matrix& out, int rows) {
  return {check_transposed(check, out.values, rows), check_scales(check, "the transposed scales", out.scales, "K")};
}

auto columns_pass(const std::vector<TensorView>& blocks, const std::optional<TensorView>& factors,
                  const Fp8Layouts& out, const Context& context) {
  Checks check(kColumns);
  constexpr std::array<const char*, gemm::kMostParts> kRows{"M_0", "M_1", "M_2"};
  check.at_most("the number of blocks", std::ssize(blocks), gemm::kMostParts);
  std::vector<dense::Source> sources;
  int rows = 0;
  for (const TensorView& block : blocks) {
    if (rows % kFp8PackSize != 0) check.fail("a block must start on a multiple of ", kFp8PackSize, " rows");
    sources.push_back(check_source(check, "a block", block, kRows[sources.size()]));
    if (row_count(block) == 0) check.fail("a block must have rows");
    rows += row_count(block);
  }
  const dense::QuantizeColumns problem{
      .blocks = sources,
      .rows = rows,
      .factors = factors ? check_scales(check, "factors", *factors, rows) : nullptr,
      .transposed = check_columns(check, out.transposed, rows),
      .upright = out.upright ? check_upright(check, *out.upright, rows) : dense::Quantized{}};
  return dense::pass_of(problem, hopper_site(check, out.transposed.values.device(), context));
}

auto gate_pass(const Fp8GateUpstream& upstream, const GateKind& kind, const Fp8GateGradients& out,
               const Context& context) {
  Checks check(kGate);
  check.tensor("grad_activated", upstream.grad_activated).dtype({DType::kBFloat16, DType::kFloat16});
  const dense::Source grad = check_source(check, "grad_activated", upstream.grad_activated, "M", "F");
  const int rows = grad.matrix.rows;
  const int width = grad.matrix.cols;
  if (width % kFp8PackSize != 0) check.fail("F must be a multiple of ", kFp8PackSize, ", but is ", width);
  check.tensor("gate_up", upstream.gate_up).dtype({grad.dtype}).shape({rows, 2 * width});
  check_kind(check, kind);
  const dense::QuantizeGate problem{
      .gating = gating_of(kind),
      .grad_activated = grad,
      .gate_up = check_source(check, "gate_up", upstream.gate_up, "M").matrix,
      .factors = check_scales(check, "factors", upstream.factors, "M"),
      .activated_scales = check_scales(check, "activated_scales", upstream.activated_scales, "M"),
      .transposed = check_columns(check, out.gate_up.transposed, rows),
      .upright = out.gate_up.upright ? check_upright(check, *out.gate_up.upright, rows) : dense::Quantized{},
      .activated = check_bytes(check, "activated", out.activated, "F", "P")};
  return dense::pass_of(problem, hopper_site(check, out.activated.device(), context));
}

}  // namespace

void fp8_quantize(const TensorView& x, const Fp8Matrix& out, const Context& context) {
  Checks check("fp8_quantize");
  const dense::Source source = check_source(check, "x", x, "M");
  [[maybe_unused]] const dense::QuantizeRows problem{source, check_upright(check, out, source.matrix.rows)};
  [[maybe_unused]] const Site site = hopper_site(check, x.device(), context);
  if constexpr (kHasHopper) dense::run_sm90(problem, site);
}

void fp8_quantize_normed(const TensorView& x, const Fp8Norm& norm, const Fp8Matrix& out,
                         const std::optional<MutableTensorView>& normed, const Context& context) {
  Checks check("fp8_quantize_normed");
  const dense::Source source = check_source(check, "x", x, "M");
  const int width = source.matrix.cols;
  check.at_most("K", width, Fp8Norm::kMaxWidth);
  if (norm.dtype != DType::kBFloat16 && norm.dtype != DType::kFloat16)
    check.fail<TypeError>("norm.dtype must be bfloat16 or float16, but is ", to_string(norm.dtype));
  [[maybe_unused]] const dense::QuantizeNormed problem{
      .x = source,
      .norm = dense::check_norm(check, "norm.weight", norm.weight, norm.eps, norm.zero_centered, width),
      .dtype = norm.dtype,
      .normed = normed ? dense::check_rows(check, "normed", *normed, norm.dtype, width) : Matrix<void>{},
      .out = check_upright(check, out, source.matrix.rows)};
  [[maybe_unused]] const Site site = hopper_site(check, x.device(), context);
  if constexpr (kHasHopper) dense::run_sm90(problem, site);
}

void fp8_transpose(const TensorView& x, const TensorView& scales, const MutableTensorView& out,
                   const Context& context) {
  Checks check("fp8_transpose");
  if (x.dtype() == DType::kUInt8) {
    check_bytes(check, "x", x, "M", "K");
  } else {
    check_source(check, "x", x, "M");
  }
  [[maybe_unused]] const dense::Transpose problem{.x = {matrix_of<const void>(x), x.dtype()},
                                                  .scales = check_scales(check, "scales", scales, "M"),
                                                  .out = check_transposed(check, out, row_count(x))};
  [[maybe_unused]] const Site site = hopper_site(check, x.device(), context);
  if constexpr (kHasHopper) dense::run_sm90(problem, site);
}

void fp8_quantize_columns(const std::vector<TensorView>& blocks, const std::optional<TensorView>& factors,
                          const Fp8Layouts& out, const Context& context) {
  Arena::run(kColumns, context.workspace, columns_pass(blocks, factors, out, context));
}

size_t fp8_quantize_columns_workspace_bytes(const std::vector<TensorView>& blocks,
                                            const std::optional<TensorView>& factors, const Fp8Layouts& out,
                                            const Context& context) {
  return Arena::measure(columns_pass(blocks, factors, out, context));
}

void fp8_gate_backward(const Fp8GateUpstream& upstream, const GateKind& kind, const Fp8GateGradients& out,
                       const Context& context) {
  Arena::run(kGate, context.workspace, gate_pass(upstream, kind, out, context));
}

size_t fp8_gate_backward_workspace_bytes(const Fp8GateUpstream& upstream, const GateKind& kind,
                                         const Fp8GateGradients& out, const Context& context) {
  return Arena::measure(gate_pass(upstream, kind, out, context));
}

}  // namespace arcweld
