#include "arcweld/linear_attention/conv.h"

#include <cmath>
#include <cstdint>

#include "backends.h"

namespace arcweld::testing {
namespace {

using Floats = std::vector<float>;
constexpr DType kFloat = DType::kFloat32;

// One channel, whose weights put each of the last three inputs in a decimal place of its own.
class Conv : public OnBackend {
 protected:
  static Buffer<float> unwritten(std::size_t count) { return {device(), Floats(count, NAN)}; }
};

TEST_P(Conv, PackedSequencesWithStatesAndTheirGradients) {
  const Buffer x(device(), Floats{1, 2, 3, 4, 5});
  const Buffer weight(device(), Floats{100, 10, 1});
  const Buffer bounds(device(), std::vector<std::int32_t>{0, 3, 3, 4});
  const Buffer initial_state(device(), Floats{8, 9, 0, 1, 6, 7});
  const Dims tokens{1, 5, 1};
  const Dims states{3, 2, 1};
  const ConvProblem problem{.x = x.view(kFloat, tokens),
                            .weight = weight.view(kFloat, {1, 3}),
                            .activation = Activation::kIdentity,
                            .cu_seqlens = bounds.view(DType::kInt32, {4}),
                            .initial_state = initial_state.view(kFloat, states)};
  const auto out = unwritten(5);
  const auto state = unwritten(6);
  call(causal_conv1d_workspace_bytes, causal_conv1d, problem,
       ConvOutputs{.out = out.view(kFloat, tokens), .state = state.view(kFloat, states)});
  EXPECT_EQ(out.read(), (Floats{891, 912, 123, 674, 0}));
  EXPECT_EQ(state.read(), (Floats{2, 3, 0, 1, 7, 4}));

  const Buffer ones(device(), Floats(5, 1));
  const Buffer halves(device(), Floats(6, 0.5));
  const auto grad_weight = unwritten(3);
  const auto grad_bias = unwritten(1);
  call(causal_conv1d_backward_workspace_bytes, causal_conv1d_backward, problem,
       ConvUpstream{.out = ones.view(kFloat, tokens), .state = halves.view(kFloat, states)},
       ConvGradients{.x = out.view(kFloat, tokens),
                     .weight = grad_weight.view(kFloat, {1, 3}),
                     .bias = grad_bias.view(kFloat, {1}),
                     .initial_state = state.view(kFloat, states)});
  EXPECT_EQ(out.read(), (Floats{111, 11.5, 1.5, 1.5, 0}));
  EXPECT_EQ(state.read(), (Floats{100, 110, 0.5, 0.5, 100, 10.5}));
  EXPECT_EQ(grad_weight.read(), (Floats{24, 19, 10}));
  EXPECT_EQ(grad_bias.read(), Floats{4});
}

TEST_P(Conv, RefusesWhatPythonCannotPass) {
  const auto memory = unwritten(8);
  const MutableTensorView x = memory.view(kFloat, {1, 4, 2});
  const TensorView weight = memory.view(kFloat, {2, 4});
  const MutableTensorView transposed(x.mutable_data(), kFloat, {1, 4, 2}, {8, 1, 4}, device());
  const MutableTensorView too_long = memory.view(kFloat, {2, std::int64_t{1} << 30, 2});
  const ConvProblem with_relu{.x = x, .weight = weight, .activation = Activation::kRelu};
  EXPECT_THROW(causal_conv1d_workspace_bytes(with_relu, {x}, context()), ValueError);
  EXPECT_THROW(causal_conv1d_workspace_bytes({x, weight}, {transposed}, context()), ValueError);
  EXPECT_THROW(causal_conv1d_workspace_bytes({too_long, weight}, {too_long}, context()), ValueError);
}

INSTANTIATE_TEST_SUITE_P(On, Conv, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
