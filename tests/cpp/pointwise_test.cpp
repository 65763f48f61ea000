#include "arcweld/layer/pointwise.h"

#include <cmath>
#include <cstdint>
#include <numeric>

#include "backends.h"

namespace arcweld::testing {
namespace {

class Pointwise : public OnBackend {
 protected:
  static Buffer<float> ramp(std::size_t size, float first) {
    std::vector<float> values(size);
    std::iota(values.begin(), values.end(), first);
    return {device(), values};
  }
};

TEST_P(Pointwise, AMergedGradientMayOverwriteItsInput) {
  const auto merged = ramp(16, -8);
  const auto out = ramp(8, 0);
  const MutableTensorView gate_up = merged.view(DType::kFloat32, {2, 8});
  const MutableTensorView product = out.view(DType::kFloat32, {2, 4});
  gated_activation(gate_up, std::nullopt, Activation::kSilu, product, context());
  EXPECT_NEAR(out.read()[0], -4 * -8 / (1 + std::exp(8.0)), 1e-8);

  fill(2, product, context());
  gated_activation_backward(gate_up, std::nullopt, Activation::kSquaredRelu, product, {.gate = gate_up}, context());
  EXPECT_EQ(merged.read(), (std::vector<float>{0, 0, 0, 0, 0, 0, 0, 0, 0, 20, 48, 84, 0, 2, 8, 18}));
}

// The gates are even and the ups odd, from 32 on, where the sigmoid is 1.
TEST_P(Pointwise, AClampedInterleavedGradientMayOverwriteItsInput) {
  const auto merged = ramp(8, 32);
  const auto out = ramp(4, 0);
  const MutableTensorView pairs = merged.view(DType::kFloat32, {4, 2});
  const MutableTensorView product = out.view(DType::kFloat32, {4, 1});
  const Swiglu kind{.alpha = 2, .gate_limit = 36, .up_limit = 35, .up_offset = -30};
  gated_activation(pairs, std::nullopt, kind, product, context());
  EXPECT_EQ(out.read(), (std::vector<float>{32 * 3, 34 * 5, 36 * 5, 36 * 5}));

  fill(1, product, context());
  gated_activation_backward(pairs, std::nullopt, kind, product, {.gate = pairs}, context());
  EXPECT_EQ(merged.read(), (std::vector<float>{3, 32, 5, 34, 5, 0, 0, 0}));
  EXPECT_THROW(gated_activation(pairs, std::nullopt, Swiglu{.up_limit = 0}, product, context()), ValueError);
}

// Each buffer ends with its tensor, so that a sanitizer sees any access beyond.
TEST_P(Pointwise, EveryAlignmentConvertsAndAddsExactly) {
  constexpr std::int64_t kRows = 3;
  for (const std::int64_t stride : {672, 676, 675}) {
    const std::int64_t width = stride - 1;
    const auto size = static_cast<std::size_t>(kRows * stride - 1);
    const auto wide = ramp(size, 0);
    const Buffer<std::uint16_t> narrow(device(), std::vector<std::uint16_t>(size));
    const MutableTensorView floats(wide.span().data(), DType::kFloat32, {kRows, width}, {stride, 1}, device());
    const MutableTensorView halves(narrow.span().data(), DType::kFloat16, {kRows, width}, {stride, 1}, device());
    copy(floats, halves, context());
    add(halves, halves, halves, context());
    activation(halves, Activation::kRelu, halves, context());
    add(floats, halves, floats, context());
    const std::vector<float> sums = wide.read();
    for (std::int64_t i = 0; i < std::ssize(sums); ++i) ASSERT_EQ(sums[i], i % stride < width ? 3 * i : i);
  }
}

TEST_P(Pointwise, TakesNegativeStrides) {
  const auto x = ramp(4, 1);
  const auto out = ramp(4, 0);
  const MutableTensorView reversed(&out.span().back(), DType::kFloat32, {4}, {-1}, device());
  copy(x.view(DType::kFloat32, {4}), reversed, context());
  EXPECT_EQ(out.read(), (std::vector<float>{4, 3, 2, 1}));
  EXPECT_THROW(copy(out.view(DType::kFloat32, {4}), reversed, context()), ValueError);
}

TEST_P(Pointwise, RefusesGradientsThatShareMemoryAndAnUnknownKind) {
  const auto inputs = ramp(4, 0);
  const auto outputs = ramp(4, 0);
  const TensorView x = inputs.view(DType::kFloat32, {4});
  const MutableTensorView out = outputs.view(DType::kFloat32, {4});
  EXPECT_THROW(gated_activation_backward(x, x, Activation::kSilu, x, {out, out}, context()), ValueError);
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  EXPECT_THROW(activation(x, Activation{99}, out, context()), ValueError);
}

INSTANTIATE_TEST_SUITE_P(, Pointwise, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
