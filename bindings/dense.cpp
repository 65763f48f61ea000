#include "arcweld/dense.h"

#include <array>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "shared.h"

namespace arcweld::binding {
namespace {

struct Slot {
  std::string_view weight, bias, a, b, scale;
};
constexpr std::array<Slot, 3> kSlots{{{"weight0", "bias0", "a0", "b0", "scale0"},
                                      {"weight1", "bias1", "a1", "b1", "scale1"},
                                      {"weight2", "bias2", "a2", "b2", "scale2"}}};

// The matrix of a contiguous tensor's rows, which spares Python a view. Any other tensor must be a matrix.
MutableTensorView rows(const Call& call, std::string_view name) {
  const MutableTensorView tensor = call.tensor(name);
  if (tensor.rank() == 0 || tensor.rank() == 2 || !tensor.is_contiguous()) return tensor;
  const Dims& shape = tensor.shape();
  const std::int64_t count = std::accumulate(shape.begin(), shape.end() - 1, std::int64_t{1}, std::multiplies());
  return {tensor.mutable_data(), tensor.dtype(), {count, shape[shape.size() - 1]}, tensor.device()};
}

std::optional<MutableTensorView> optional_rows(const Call& call, std::string_view name) {
  return call.has(name) ? std::optional(rows(call, name)) : std::nullopt;
}

std::optional<LoraTerm> lora_term(const Call& call, std::string_view left, std::string_view right) {
  if (!call.has(left)) return std::nullopt;
  return LoraTerm{.left = rows(call, left), .right = call.tensor(right)};
}

template <bool kIsFp8>
std::optional<Fp8Scales> fp8_scales(const Call& call) {
  if (!kIsFp8) return std::nullopt;
  return Fp8Scales{.rows = call.tensor("row_scales"),
                   .cols = call.tensor("col_scales"),
                   .dtype = call.flag("is_float16") ? DType::kFloat16 : DType::kBFloat16};
}

template <bool kIsFp8>
DenseInputs inputs(const Call& call) {
  DenseInputs inputs{
      .x = rows(call, "x"), .layers = {}, .lora = lora_term(call, "xa", "lora_b"), .fp8 = fp8_scales<kIsFp8>(call)};
  for (const Slot& slot : kSlots) {
    if (call.has(slot.weight)) inputs.layers.push_back({call.tensor(slot.weight), call.optional_tensor(slot.bias)});
  }
  return inputs;
}

template <bool kIsFp8>
DenseUpstream upstream(const Call& call) {
  DenseUpstream upstream{.grad_out = call.tensor("grad_out"),
                         .weights = {},
                         .lora = lora_term(call, "grad_xa", "lora_a"),
                         .fp8 = fp8_scales<kIsFp8>(call)};
  for (const Slot& slot : kSlots) {
    if (call.has(slot.weight)) upstream.weights.push_back(call.tensor(slot.weight));
  }
  return upstream;
}

HeadTransform head_transform(const Call& call) {
  const auto norm = [&](std::string_view weight, std::string_view eps, std::string_view zero_centered) {
    if (!call.has(eps)) return std::optional<HeadNorm>();
    return std::optional(HeadNorm{call.optional_tensor(weight), call.number(eps), call.flag(zero_centered)});
  };
  return {.q_norm = norm("q_weight", "q_eps", "q_zero_centered"),
          .k_norm = norm("k_weight", "k_eps", "k_zero_centered"),
          .angles = angles(call)};
}

// It also makes `xa`.
void pack(Call& call) {
  std::vector<Adapter> adapters;
  std::int64_t first_row = 0;
  for (const Slot& slot : kSlots) {
    if (!call.has(slot.weight)) break;
    if (call.has(slot.a)) {
      adapters.push_back({call.tensor(slot.a), call.tensor(slot.b), call.number(slot.scale), first_row});
    }
    first_row += call.tensor(slot.weight).shape()[0];
  }
  const PackedAdapters packed{.a = call.tensor("lora_a"), .b = call.tensor("lora_b")};
  const auto pack_and_multiply = [&](const DenseInputs& inputs, const std::optional<TensorView>& residual,
                                     const MutableTensorView& xa, const Context& context) {
    pack_adapters(adapters, packed, context);
    linear(inputs, residual, xa, context);
  };
  call.run_in_workspace(linear_workspace_bytes, pack_and_multiply,
                        DenseInputs{.x = rows(call, "x"), .layers = {{packed.a}}}, std::nullopt, rows(call, "xa"));
}

template <bool kIsFp8>
void plain_forward(Call& call) {
  call.run_in_workspace(linear_workspace_bytes, linear, inputs<kIsFp8>(call),
                        std::optional<TensorView>(optional_rows(call, "residual")), rows(call, "out"));
}

template <bool kIsFp8>
void plain_backward(Call& call) {
  call.run_in_workspace(linear_backward_workspace_bytes, linear_backward, upstream<kIsFp8>(call), rows(call, "grad_x"));
}

template <bool kIsFp8>
void gated_forward(Call& call) {
  call.run_in_workspace(
      gated_linear_workspace_bytes, gated_linear, inputs<kIsFp8>(call), gate_kind(call),
      GatedLinearOutputs{.activated = rows(call, "activated"), .gate_up = optional_rows(call, "gate_up")});
}

template <bool kIsFp8>
void gated_backward(Call& call) {
  call.run_in_workspace(
      gated_linear_backward_workspace_bytes, gated_linear_backward, upstream<kIsFp8>(call), rows(call, "gate_up"),
      gate_kind(call),
      GatedLinearGradients{.gate_up = rows(call, "grad_gate_up"), .activated = call.optional_tensor("activated")});
}

template <bool kIsFp8>
void attention_forward(Call& call) {
  call.run_in_workspace(attention_inputs_workspace_bytes, attention_inputs, inputs<kIsFp8>(call), head_transform(call),
                        AttentionOutputs{.q = call.tensor("q"),
                                         .k = call.tensor("k"),
                                         .v = call.tensor("v"),
                                         .q_unnormed = call.optional_tensor("q_unnormed"),
                                         .k_unnormed = call.optional_tensor("k_unnormed")});
}

void attention_backward(Call& call) {
  call.run_in_workspace(attention_inputs_backward_workspace_bytes, attention_inputs_backward,
                        AttentionUpstream{.grad_q = call.tensor("grad_q"),
                                          .grad_k = call.tensor("grad_k"),
                                          .grad_v = call.tensor("grad_v"),
                                          .q_unnormed = call.optional_tensor("q_unnormed"),
                                          .k_unnormed = call.optional_tensor("k_unnormed")},
                        head_transform(call),
                        AttentionGradients{.projected = call.tensor("grad_projected"),
                                           .q_weight = call.optional_tensor("grad_q_weight"),
                                           .k_weight = call.optional_tensor("grad_k_weight")});
}

Fp8Matrix quantized(const Call& call, std::string_view values, std::string_view scales) {
  return {.values = call.tensor(values), .scales = call.tensor(scales)};
}

std::vector<TensorView> blocks(const Call& call) {
  std::vector<TensorView> found;
  for (const std::string_view name : {"block0", "block1", "block2"}) {
    if (call.has(name)) found.push_back(rows(call, name));
  }
  return found;
}

// Those of a contiguous matrix or vector.
MutableTensorView row_range(const MutableTensorView& tensor, std::int64_t first, std::int64_t count) {
  if (!tensor.is_contiguous() || first + count > tensor.shape()[0]) throw std::logic_error("the blocks don't fit");
  const std::int64_t width = tensor.rank() == 1 ? 1 : tensor.shape()[1];
  return {static_cast<std::byte*>(tensor.mutable_data()) + first * width * size_of(tensor.dtype()), tensor.dtype(),
          tensor.rank() == 1 ? Dims{count} : Dims{count, width}, tensor.device()};
}

// The blocks, one below the other.
void quantize(Call& call) {
  const Fp8Matrix out = quantized(call, "values", "scales");
  std::int64_t first = 0;
  for (const TensorView& block : blocks(call)) {
    const std::int64_t count = block.shape()[0];
    fp8_quantize(block, {.values = row_range(out.values, first, count), .scales = row_range(out.scales, first, count)},
                 call.context());
    first += count;
  }
}

void quantize_normed(Call& call) {
  const MutableTensorView normed = rows(call, "normed");
  const Fp8Norm norm{call.optional_tensor("weight"), call.number("eps"), call.flag("zero_centered"), normed.dtype()};
  fp8_quantize_normed(rows(call, "x"), norm, quantized(call, "values", "scales"),
                      call.flag("fills_normed") ? std::optional(normed) : std::nullopt, call.context());
}

void transpose(Call& call) {
  fp8_transpose(call.tensor("x"), call.tensor("scales"), call.tensor("out"), call.context());
}

Fp8Layouts layouts(const Call& call) {
  Fp8Layouts out{.transposed = quantized(call, "transposed_values", "transposed_scales")};
  if (call.has("values")) out.upright = quantized(call, "values", "scales");
  return out;
}

void quantize_columns(Call& call) {
  call.run_in_workspace(fp8_quantize_columns_workspace_bytes, fp8_quantize_columns, blocks(call),
                        std::optional<TensorView>(call.optional_tensor("factors")), layouts(call));
}

void quantize_gate_gradients(Call& call) {
  call.run_in_workspace(fp8_gate_backward_workspace_bytes, fp8_gate_backward,
                        Fp8GateUpstream{.grad_activated = call.tensor("grad_activated"),
                                        .gate_up = call.tensor("gate_up"),
                                        .factors = call.tensor("factors"),
                                        .activated_scales = call.tensor("activated_scales")},
                        gate_kind(call),
                        Fp8GateGradients{.gate_up = layouts(call), .activated = call.tensor("activated")});
}

const Exports kExports{{"pack_adapters", pack},
                       {"linear", plain_forward<false>},
                       {"linear_fp8", plain_forward<true>},
                       {"linear_backward", plain_backward<false>},
                       {"linear_backward_fp8", plain_backward<true>},
                       {"gated_linear", gated_forward<false>},
                       {"gated_linear_fp8", gated_forward<true>},
                       {"gated_linear_backward", gated_backward<false>},
                       {"gated_linear_backward_fp8", gated_backward<true>},
                       {"attention_inputs", attention_forward<false>},
                       {"attention_inputs_fp8", attention_forward<true>},
                       {"attention_inputs_backward", attention_backward},
                       {"fp8_quantize", quantize},
                       {"fp8_quantize_normed", quantize_normed},
                       {"fp8_gate_backward", quantize_gate_gradients},
                       {"fp8_transpose", transpose},
                       {"fp8_quantize_columns", quantize_columns}};

}  // namespace
}  // namespace arcweld::binding
