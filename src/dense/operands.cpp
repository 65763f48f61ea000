#include "dense/operands.h"

#include "core/matrix_of.h"

namespace arcweld::dense {
namespace {

using gemm::DenseOperands;
using gemm::kMostParts;
using gemm::kPackSize;

constexpr int64_t kMostSize = 1 << 28;  // So that three padded widths, or a padded M, fit an int.
constexpr std::array<std::string_view, kMostParts> kWeights{"weight 0", "weight 1", "weight 2"};
constexpr std::array<std::string_view, kMostParts> kBiases{"bias 0", "bias 1", "bias 2"};

DenseOperands::Bits check_operand(Checks& check, std::string_view name, const TensorView& tensor, DType dtype, Dim rows,
                                  Dim cols) {
  if (dtype == DType::kUInt8) {
    const auto bytes = check_bytes(check, name, tensor, rows, cols);
    return {static_cast<const std::uint16_t*>(tensor.data()), bytes.rows, bytes.cols / 2, bytes.row_stride / 2};
  }
  check.tensor(name, tensor).dtype({dtype}).shape({rows, cols});
  check_packs(check, name, tensor);
  check_sizes(check, name, tensor);
  return matrix_of<const std::uint16_t>(tensor);
}

DenseOperands::Bits check_weight(Checks& check, size_t index, const TensorView& weight, DType dtype) {
  constexpr std::array<const char*, kMostParts> kRows{"N_0", "N_1", "N_2"};
  const auto bits = check_operand(check, kWeights[index], weight, dtype, kRows[index], "K");
  if (bits.rows == 0 || bits.rows % kPackSize != 0) {
    check.fail(kWeights[index], " must have a positive multiple of ", kPackSize, " rows, but has ", bits.rows);
  }
  return bits;
}

DType check_first(Checks& check, std::string_view name, const TensorView& tensor, const std::optional<Fp8Scales>& fp8,
                  size_t layers, size_t least, size_t most) {
  if (!fp8) check.tensor(name, tensor).dtype({DType::kBFloat16, DType::kFloat16});
  if (fp8 && fp8->dtype != DType::kBFloat16 && fp8->dtype != DType::kFloat16)
    check.fail<TypeError>("fp8.dtype must be bfloat16 or float16, but is ", to_string(fp8->dtype));
  if (layers < least || layers > most)
    check.fail("there must be ", least, " to ", most, " layers, but there are ", layers);
  return fp8 ? fp8->dtype : tensor.dtype();
}

}  // namespace

void check_packs(Checks& check, std::string_view name, const TensorView& tensor, int pack_size) {
  if (tensor.numel() == 0) return;
  check.tensor(name, tensor).aligned(16);
  const int last = tensor.rank() - 1;
  bool fits = tensor.shape()[last] % pack_size == 0 && tensor.strides()[last] == 1;
  for (int axis = 0; axis < last; ++axis) {
    const int64_t stride = tensor.strides()[axis];
    if (tensor.shape()[axis] == 1) continue;
    fits &= stride % pack_size == 0 && stride >= tensor.shape()[last];
    // Only the batch axis of [B, S, heads, D] may have more.
    if (last - axis <= 2) check.at_most("a row's stride", stride, gemm::kMostRowStride);
  }
  if (fits) return;
  check.fail(name, " must have contiguous rows, whose length and strides are multiples of ", pack_size,
             ", but has shape ", to_string(tensor.shape()), " and strides ", to_string(tensor.strides()));
}

void check_sizes(Checks& check, std::string_view name, const TensorView& matrix) {
  for (const int64_t each : matrix.shape()) check.at_most("a matrix's size", each, kMostSize);
  if (col_count(matrix) == 0) check.fail(name, " must have columns, but has shape ", to_string(matrix.shape()));
}

Norm check_norm(Checks& check, std::string_view name, const std::optional<TensorView>& weight, double eps,
                bool zero_centered, int width) {
  if (!(eps >= 0)) check.fail("a norm's eps must be at least 0, but is ", eps);
  Norm checked{.is_on = true, .zero_centered = zero_centered, .eps = static_cast<float>(eps)};
  if (weight) {
    check.tensor(name, *weight).floating().shape({width});
    check_packs(check, name, *weight);
    checked.dtype = weight->dtype();
    checked.weight = weight->data();
  }
  return checked;
}

Matrix<std::uint8_t> check_bytes(Checks& check, std::string_view name, const TensorView& tensor, Dim rows, Dim cols) {
  check.tensor(name, tensor).dtype({DType::kUInt8}).shape({rows, cols});
  check_packs(check, name, tensor, kFp8PackSize);
  check_sizes(check, name, tensor);
  return matrix_of<std::uint8_t>(tensor);
}

float* check_scales(Checks& check, std::string_view name, const TensorView& tensor, Dim size) {
  check.tensor(name, tensor).dtype({DType::kFloat32}).shape({size}).contiguous();
  return static_cast<float*>(const_cast<void*>(tensor.data()));
}

Matrix<void> check_rows(Checks& check, std::string_view name, const TensorView& tensor, DType dtype, int cols) {
  check.tensor(name, tensor).dtype({dtype}).shape({"M", cols});
  check_packs(check, name, tensor);
  return matrix_of<void>(tensor);
}

DenseOperands check_forward(Checks& check, const DenseInputs& inputs, size_t least_layers, size_t most_layers) {
  DenseOperands operands{
      .dtype = check_first(check, "x", inputs.x, inputs.fp8, inputs.layers.size(), least_layers, most_layers)};
  const DType stored = inputs.fp8 ? DType::kUInt8 : operands.dtype;
  gemm::Parts& parts = operands.parts;
  DenseOperands::Term& main = operands.terms[operands.term_count++];
  main.a = check_operand(check, "x", inputs.x, stored, "M", "K");
  for (const auto& [weight, bias] : inputs.layers) {
    const int part = parts.count;
    main.b[part] = check_weight(check, part, weight, stored);
    parts.add(main.b[part].rows);
    if (!bias) continue;
    check.tensor(kBiases[part], *bias).dtype({operands.dtype}).shape({parts.widths[part]});
    check_packs(check, kBiases[part], *bias);
    operands.biases[part] = bias->data();
  }
  if (inputs.fp8) {
    operands.scales = {check_scales(check, "fp8.rows", inputs.fp8->rows, "M"),
                       check_scales(check, "fp8.cols", inputs.fp8->cols, parts.joined_width())};
    check.tensor("fp8.cols", inputs.fp8->cols).aligned(16);
  }
  if (inputs.lora) {
    DenseOperands::Term& lora = operands.terms[operands.term_count++];
    lora.a = check_operand(check, "lora.left", inputs.lora->left, operands.dtype, "M", "R");
    const auto b = check_operand(check, "lora.right", inputs.lora->right, operands.dtype, parts.joined_width(), "R");
    for (int part = 0; part < parts.count; ++part) lora.b[part] = b.row_range(parts.starts[part], parts.widths[part]);
  }
  return operands;
}

DenseOperands check_backward(Checks& check, const DenseUpstream& upstream) {
  if (upstream.fp8) {
    DenseInputs inputs{.x = upstream.grad_out, .layers = {}, .lora = upstream.lora, .fp8 = upstream.fp8};
    for (const TensorView& weight : upstream.weights) inputs.layers.push_back({weight});
    return check_forward(check, inputs, 1, 1);
  }
  DenseOperands operands{
      .dtype = check_first(check, "grad_out", upstream.grad_out, std::nullopt, upstream.weights.size(), 1, kMostParts)};
  int width = 0;
  for (const TensorView& weight : upstream.weights) {
    const int term = operands.term_count++;
    operands.terms[term].b[0] = check_weight(check, term, weight, operands.dtype);
    width += operands.terms[term].b[0].rows;
  }
  operands.parts.add(operands.terms[0].b[0].cols);
  const auto grad_out = check_operand(check, "grad_out", upstream.grad_out, operands.dtype, "M", width);
  for (int term = 0, start = 0; term < operands.term_count; ++term) {
    auto& [a, b] = operands.terms[term];
    a = grad_out.rows > 0 ? grad_out.col_range(start, b[0].rows) : grad_out;
    start += b[0].rows;
  }
  if (upstream.lora) {
    DenseOperands::Term& lora = operands.terms[operands.term_count++];
    lora.a = check_operand(check, "lora.left", upstream.lora->left, operands.dtype, "M", "R");
    lora.b[0] = check_operand(check, "lora.right", upstream.lora->right, operands.dtype, "R", "K");
  }
  return operands;
}

}  // namespace arcweld::dense
