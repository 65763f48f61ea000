#include "arcweld/layer/rotary.h"

#include <cmath>
#include <cstdint>
#include <numeric>

#include "backends.h"

namespace arcweld::testing {
namespace {

using std::int64_t;

std::vector<float> count_from(float first, int64_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// Small whole numbers, so that every result is exact.
struct Example {
  static constexpr int64_t kTokens = 3;
  static constexpr int64_t kHeads = 5;

  [[nodiscard]] std::vector<float> expected(float direction) const {
    std::vector<float> y = x;
    for (int64_t head = 0; head < kTokens * kHeads; ++head) {
      for (int64_t i = 0; i < pairs; ++i) {
        const int64_t first = head * width + (pairing == RotaryPairing::kHalves ? i : 2 * i);
        const int64_t second = first + (pairing == RotaryPairing::kHalves ? pairs : 1);
        const int64_t angle = positions[head / kHeads] * pairs + i;
        y[first] = x[first] * cos[angle] - direction * x[second] * sin[angle];
        y[second] = x[second] * cos[angle] + direction * x[first] * sin[angle];
      }
    }
    return y;
  }

  int64_t pairs;
  int64_t width;
  RotaryPairing pairing;
  std::vector<float> x = count_from(1, (kTokens * kHeads) * width);
  std::vector<float> cos = count_from(-3, 2 * pairs);
  std::vector<float> sin = count_from(2, 2 * pairs);
  std::vector<int> positions = {1, 0, 1};
};

class Rotary : public OnBackend {
 protected:
  static void expect_results(const Example& example) {
    const Buffer x(device(), example.x);
    const Buffer cos(device(), example.cos);
    const Buffer sin(device(), example.sin);
    const Buffer positions(device(), example.positions);
    const Buffer out(device(), std::vector<float>(example.x.size(), NAN));
    const Dims shape{Example::kTokens, Example::kHeads, example.width};
    const RotaryAngles angles{.cos = cos.view(DType::kFloat32, {2, example.pairs}),
                              .sin = sin.view(DType::kFloat32, {2, example.pairs}),
                              .positions = positions.view(DType::kInt32, {Example::kTokens}),
                              .pairing = example.pairing};
    rotary(x.view(DType::kFloat32, shape), angles, out.view(DType::kFloat32, shape), context());
    EXPECT_EQ(out.read(), example.expected(1));
    rotary_backward(x.view(DType::kFloat32, shape), angles, out.view(DType::kFloat32, shape), context());
    EXPECT_EQ(out.read(), example.expected(-1));
    rotary_in_place(x.view(DType::kFloat32, shape), angles, context());
    EXPECT_EQ(x.read(), example.expected(1));
  }
};

TEST_P(Rotary, RotatesWithEverySizeOfVector) {
  for (const RotaryPairing pairing : {RotaryPairing::kHalves, RotaryPairing::kInterleaved}) {
    for (const auto& [pairs, width] : {std::pair(8, 16), {4, 20}, {6, 18}, {3, 9}}) {
      expect_results({.pairs = pairs, .width = width, .pairing = pairing});
    }
  }
}

TEST_P(Rotary, WalksNegativeStrides) {
  const Buffer<float> x(device(), {1, 2, 3, 4});
  const Buffer<float> cos(device(), {0, 2});
  const Buffer<float> sin(device(), {1, 0});
  const MutableTensorView reversed(x.span().data() + 3, DType::kFloat32, {2, 1, 2}, {-2, 1, -1}, device());
  rotary_in_place(reversed, {cos.view(DType::kFloat32, {2, 1}), sin.view(DType::kFloat32, {2, 1})}, context());
  EXPECT_EQ(x.read(), (std::vector<float>{2, 4, 4, -3}));
}

TEST_P(Rotary, RefusesAnOutputThatItCannotFill) {
  const Buffer x(device(), std::vector<float>(6));
  const Buffer table(device(), std::vector<float>(2));
  const RotaryAngles angles{table.view(DType::kFloat32, {1, 2}), table.view(DType::kFloat32, {1, 2})};
  const TensorView input = x.view(DType::kFloat32, {1, 1, 4});
  const MutableTensorView shifted(x.span().data() + 2, DType::kFloat32, {1, 1, 4}, device());
  EXPECT_THROW(rotary(input, angles, shifted, context()), ValueError);
  EXPECT_THROW(rotary(input, angles, x.view(DType::kFloat32, {1, 1, 6}), context()), ValueError);
  EXPECT_THROW(rotary(input, angles, x.view(DType::kFloat16, {1, 1, 4}), context()), TypeError);
}

INSTANTIATE_TEST_SUITE_P(On, Rotary, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
