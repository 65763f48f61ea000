#include "arcweld/layer/norm.h"

#include <cmath>
#include <cstdint>

#include "backends.h"

namespace arcweld::testing {
namespace {

// Every row alternates between its mean plus and minus 2, so it normalises to 1, -1, 1 and so on. The upstream gradient
// is 1, 1, -1, -1 and so on, which has no part along that or along a constant, and so passes straight through.
class Norm : public OnBackend {
 protected:
  struct Shape {
    std::int64_t rows;
    std::int64_t width;
  };
  // Teams within a warp, of several warps, of a cluster that takes a second row, and beyond. Small, for racecheck.
  static constexpr Shape kShapes[] = {{70, 12}, {9, 1024}, {3, 4104}, {45, 16392}, {1, 140000}};

  template <class Value>
  static Buffer<float> floats(std::int64_t count, const Value& value) {
    std::vector<float> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = value(i);
    return {device(), values};
  }
  static auto constant(float value) {
    return [=](std::int64_t) { return value; };
  }
  static auto wave(float mean, float amplitude, int half_period = 1) {
    return [=](std::int64_t i) { return i / half_period % 2 == 0 ? mean + amplitude : mean - amplitude; };
  }

  template <class Value>
  static void expect_values(const Buffer<float>& buffer, const Value& value) {
    const std::vector<float> values = buffer.read();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (std::abs(values[i] - value(i)) <= 1e-4 * (1 + std::abs(value(i)))) continue;
      FAIL() << values[i] << " is not " << value(i) << ", at " << i << " of " << values.size();
    }
  }
};

TEST_P(Norm, LayerNormAndItsGradients) {
  for (const auto [rows, width] : kShapes) {
    const Dims shape{rows, width};
    const Dims columns{width};
    const auto x = floats(rows * width, wave(1000, 2));
    const auto dy = floats(rows * width, wave(0, 1, 2));
    const auto weight = floats(width, constant(3));
    const auto out = floats(rows * width, constant(NAN));
    const auto grad_weight = floats(width, constant(NAN));
    const auto grad_bias = floats(width, constant(NAN));
    const NormProblem problem{x.view(DType::kFloat32, shape), weight.view(DType::kFloat32, columns), 0};

    call(layer_norm_workspace_bytes, layer_norm, problem, problem.weight, out.view(DType::kFloat32, shape));
    expect_values(out, wave(3, 3));
    call(layer_norm_backward_workspace_bytes, layer_norm_backward, problem, dy.view(DType::kFloat32, shape),
         LayerNormGradients{out.view(DType::kFloat32, shape), grad_weight.view(DType::kFloat32, columns),
                            grad_bias.view(DType::kFloat32, columns)});
    const auto total_dy = wave(0, static_cast<float>(rows), 2);
    expect_values(out, wave(0, 1.5, 2));
    expect_values(grad_bias, total_dy);
    expect_values(grad_weight, [&](std::int64_t i) { return total_dy(i) * wave(0, 1)(i); });
  }
}

TEST_P(Norm, AddRmsNormAndItsGradient) {
  for (const auto [rows, width] : kShapes) {
    const Dims shape{rows, width};
    const auto x = floats(rows * width, wave(5, 2));
    const auto residual = floats(rows * width, constant(-5));
    const auto dy = floats(rows * width, wave(0, 1, 2));
    const auto out = floats(rows * width, constant(NAN));
    const auto summed = floats(rows * width, constant(NAN));
    const auto view = [&](const Buffer<float>& buffer) { return buffer.view(DType::kFloat32, shape); };

    call(add_rms_norm_workspace_bytes, add_rms_norm, NormProblem{.x = view(x), .eps = 0}, view(residual), view(out),
         view(summed));
    expect_values(summed, wave(0, 2));
    expect_values(out, wave(0, 1));
    call(rms_norm_backward_workspace_bytes, rms_norm_backward, NormProblem{.x = view(summed), .eps = 0}, view(dy),
         view(residual), RmsNormGradients{.x = view(out)});
    expect_values(out, wave(-5, 0.5, 2));
  }
}

TEST_P(Norm, RefusesOutputsThatItCannotFill) {
  const auto memory = floats(12, constant(0));
  const MutableTensorView x = memory.view(DType::kFloat32, {3, 4});
  const MutableTensorView transposed(memory.span().data(), DType::kFloat32, {3, 4}, {1, 3}, device());
  const MutableTensorView too_wide = memory.view(DType::kFloat32, {0, kMaxNormWidth + 1});
  EXPECT_THROW(rms_norm_workspace_bytes({x}, memory.view(DType::kFloat32, {4, 3}), context()), ValueError);
  EXPECT_THROW(rms_norm_workspace_bytes({x}, transposed, context()), ValueError);
  EXPECT_THROW(rms_norm_workspace_bytes({too_wide}, too_wide, context()), ValueError);
  EXPECT_THROW(add_rms_norm_workspace_bytes({x}, x, x, memory.view(DType::kFloat16, {3, 4}), context()), TypeError);
}

INSTANTIATE_TEST_SUITE_P(On, Norm, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
