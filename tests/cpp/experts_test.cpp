// The experts' products on small integers, whose sums are exact in every type.
#include <bit>
#include <cstdint>
#include <vector>

#include "arcweld/moe/grouped_linear.h"
#include "arcweld/moe/mlp.h"
#include "backends.h"

namespace arcweld::testing {
namespace {

using Bits = std::uint16_t;
using Values = std::vector<Bits>;

constexpr DType kType = DType::kBFloat16;

Bits bfloat16(int value) { return static_cast<Bits>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16U); }

template <class Element>
Values matrix(int rows, int cols, const Element& element) {
  Values values;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) values.push_back(bfloat16(element(row, col)));
  }
  return values;
}

Values filled(int count, int value) {
  return {matrix(1, count, [&](int, int) { return value; })};
}

using Experts = OnBackend;

// Expert 0 owns rows [2, 7), expert 1 none, and expert 2 rows [9, 265).
TEST_P(Experts, GroupedLinearKeepsEachExpertToItsRows) {
  constexpr int kRows = 270;
  constexpr int kDepth = 72;
  constexpr int kWidth = 40;
  const auto scale = [](int row) { return row >= 2 && row < 7 ? 1 : 3 * static_cast<int>(row >= 9 && row < 265); };
  const Buffer<int> begins(device(), {2, 7, 9});
  const Buffer<int> ends(device(), {7, 7, 265});
  const Buffer<Bits> x(device(), filled(kRows * kDepth, 1));
  const Buffer<Bits> weight(device(), matrix(3, kWidth * kDepth, [](int expert, int) { return expert + 1; }));
  const GroupedLinearInputs inputs{.x = x.view(kType, {kRows, kDepth}),
                                   .weight = weight.view(kType, {3, kWidth, kDepth}),
                                   .experts = {begins.view(DType::kInt32, {3}), ends.view(DType::kInt32, {3})}};

  const Buffer<Bits> out(device(), filled(kRows * kWidth, -1));
  call(grouped_linear_workspace_bytes, grouped_linear, inputs, out.view(kType, {kRows, kWidth}));
  EXPECT_EQ(out.read(), matrix(kRows, kWidth, [&](int row, int) { return kDepth * scale(row); }));

  const Buffer<Bits> grad_out(device(), filled(kRows * kWidth, 1));
  const Buffer<Bits> grad_x(device(), filled(kRows * kDepth, -1));
  const Buffer<Bits> grad_weight(device(), filled(3 * kWidth * kDepth, -1));
  call(grouped_linear_backward_workspace_bytes, grouped_linear_backward, inputs, grad_out.view(kType, {kRows, kWidth}),
       GroupedLinearGradients{.x = grad_x.view(kType, {kRows, kDepth}),
                              .weight = grad_weight.view(kType, {3, kWidth, kDepth})});
  EXPECT_EQ(grad_x.read(), matrix(kRows, kDepth, [&](int row, int) { return kWidth * scale(row); }));
  EXPECT_EQ(grad_weight.read(),
            matrix(3, kWidth * kDepth, [](int expert, int) { return std::vector{5, 0, 256}[expert]; }));
}

TEST_P(Experts, AGradientsPaddingIsLeftAlone) {
  constexpr int kRows = 8;
  constexpr int kDepth = 20;
  constexpr int kStride = 24;
  const Buffer<int> begins(device(), {0});
  const Buffer<int> ends(device(), {kRows});
  const Buffer<Bits> ones(device(), filled(kRows * kStride, 1));
  const Buffer<Bits> gradient(device(), filled(kRows * kStride, -1));
  const auto padded = [](const Buffer<Bits>& buffer) {
    return MutableTensorView(buffer.span().data(), kType, {1, kRows, kDepth}, {0, kStride, 1}, device());
  };
  const GroupedLinearInputs inputs{.x = {ones.span().data(), kType, {kRows, kDepth}, {kStride, 1}, device()},
                                   .weight = padded(ones),
                                   .experts = {begins.view(DType::kInt32, {1}), ends.view(DType::kInt32, {1})}};
  call(grouped_linear_backward_workspace_bytes, grouped_linear_backward, inputs, ones.view(kType, {kRows, kRows}),
       GroupedLinearGradients{.weight = padded(gradient)});
  EXPECT_EQ(gradient.read(), matrix(kRows, kStride, [](int, int col) { return col < kDepth ? kRows : -1; }));
}

// All tokens but the last go to one expert. With ones everywhere and a router weight of 2, each gate and up is H.
TEST_P(Experts, MlpRunsBothWays) {
  constexpr int kLive = 512;
  constexpr int kTokens = kLive + 1;
  constexpr int kH = 16;
  constexpr int kF = 128;
  constexpr int kGateUp = 2 * kF;
  std::vector<int> slots(kTokens, -1);
  for (int token = 0; token < kLive; ++token) slots[token] = token;
  const Buffer<int> rows(device(), slots);
  const Buffer<int> begins(device(), {0});
  const Buffer<int> ends(device(), {kLive});
  const Buffer<Bits> ones(device(), filled(kTokens * kH, 1));
  const Buffer<Bits> twos(device(), filled(kTokens, 2));
  const MoeMlpInputs inputs{.x = ones.view(kType, {kTokens, kH}),
                            .plan = {rows.view(DType::kInt32, {kTokens, 1}),
                                     {begins.view(DType::kInt32, {1}), ends.view(DType::kInt32, {1})}},
                            .weights = twos.view(kType, {kTokens, 1}),
                            .gate_up = ones.view(kType, {1, kGateUp, kH}),
                            .down = ones.view(kType, {1, kH, kF}),
                            .kind = Activation::kRelu};
  const auto by_token = [](int cols, int value) {
    return matrix(kTokens, cols, [&](int token, int) { return token < kLive ? value : 0; });
  };

  const Buffer<Bits> out(device(), filled(kTokens * kH, -1));
  const Buffer<Bits> projected(device(), filled(kTokens * kGateUp, -1));
  const MoeMlpOutputs outputs{out.view(kType, {kTokens, kH}), projected.view(kType, {kTokens, kGateUp})};
  call(moe_mlp_workspace_bytes, moe_mlp, inputs, outputs);
  EXPECT_EQ(out.read(), by_token(kH, 2 * kF * kH * kH));
  EXPECT_EQ(projected.read(), by_token(kGateUp, kH));

  const Buffer<Bits> grad_x(device(), filled(kTokens * kH, -1));
  const Buffer<Bits> grad_weights(device(), filled(kTokens, -1));
  const Buffer<Bits> grad_gate_up(device(), filled(kGateUp * kH, -1));
  const Buffer<Bits> grad_down(device(), filled(kH * kF, -1));
  call(moe_mlp_backward_workspace_bytes, moe_mlp_backward, inputs, projected.view(kType, {kTokens, kGateUp}), inputs.x,
       MoeMlpGradients{.x = grad_x.view(kType, {kTokens, kH}),
                       .weights = grad_weights.view(kType, {kTokens, 1}),
                       .gate_up = grad_gate_up.view(kType, {1, kGateUp, kH}),
                       .down = grad_down.view(kType, {1, kH, kF})});
  constexpr int kGradProjected = 2 * kH * kH;
  EXPECT_EQ(grad_x.read(), by_token(kH, 2 * kF * kGradProjected));
  EXPECT_EQ(grad_weights.read(), by_token(1, kF * kH * kH * kH));
  EXPECT_EQ(grad_gate_up.read(), filled(kGateUp * kH, kLive * kGradProjected));
  EXPECT_EQ(grad_down.read(), filled(kH * kF, kLive * 2 * kH * kH));
}

// With weights of 0, the biases alone make each gate 64 and each up 2. The gate is cut to 32, where the sigmoid is 1.
TEST_P(Experts, MlpHasBiasesAndAClampedInterleavedGate) {
  constexpr int kSize = 8;
  constexpr int kGateUp = 2 * kSize;
  const Buffer<int> zero(device(), std::vector{0});
  const Buffer<int> one(device(), std::vector{1});
  const Buffer<Bits> zeros(device(), filled(kGateUp * kSize, 0));
  const Buffer<Bits> ones(device(), filled(kSize * kSize, 1));
  const Buffer<Bits> twos(device(), filled(kSize, 2));
  const Buffer<Bits> bias(device(), matrix(1, kGateUp, [](int, int col) { return col % 2 == 0 ? 64 : 2; }));
  MoeMlpInputs inputs{
      .x = ones.view(kType, {1, kSize}),
      .plan = {zero.view(DType::kInt32, {1, 1}), {zero.view(DType::kInt32, {1}), one.view(DType::kInt32, {1})}},
      .weights = twos.view(kType, {1, 1}),
      .gate_up = zeros.view(kType, {1, kGateUp, kSize}),
      .down = ones.view(kType, {1, kSize, kSize}),
      .kind = Swiglu{.gate_limit = 32, .up_offset = -1},
      .interleaved = true,
      .gate_up_bias = bias.view(kType, {1, kGateUp}),
      .down_bias = twos.view(kType, {1, kSize})};
  const Buffer<Bits> out(device(), filled(kSize, -1));
  const Buffer<Bits> projected(device(), filled(kGateUp, -1));
  const MutableTensorView kept = projected.view(kType, {1, kGateUp});
  call(moe_mlp_workspace_bytes, moe_mlp, inputs, MoeMlpOutputs{out.view(kType, {1, kSize}), kept});
  constexpr int kOutput = kSize * 32 + 2;
  EXPECT_EQ(out.read(), filled(kSize, 2 * kOutput));

  const Buffer<Bits> grad_weights(device(), filled(1, -1));
  const Buffer<Bits> grad_gate_up_bias(device(), filled(kGateUp, -1));
  const Buffer<Bits> grad_down_bias(device(), filled(kSize, -1));
  const MoeMlpGradients gradients{.weights = grad_weights.view(kType, {1, 1}),
                                  .gate_up_bias = grad_gate_up_bias.view(kType, {1, kGateUp}),
                                  .down_bias = grad_down_bias.view(kType, {1, kSize})};
  call(moe_mlp_backward_workspace_bytes, moe_mlp_backward, inputs, kept, inputs.x, gradients);
  EXPECT_EQ(grad_weights.read(), filled(1, kSize * kOutput));
  EXPECT_EQ(grad_gate_up_bias.read(), matrix(1, kGateUp, [](int, int col) { return col % 2 * 2 * kSize * 32; }));
  EXPECT_EQ(grad_down_bias.read(), filled(kSize, 2));

  inputs.down_bias.reset();
  EXPECT_THROW(moe_mlp_backward_workspace_bytes(inputs, kept, inputs.x, gradients, context()), ValueError);
}

INSTANTIATE_TEST_SUITE_P(Backends, Experts, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
