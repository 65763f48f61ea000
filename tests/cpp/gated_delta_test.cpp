#include "arcweld/decode/gated_delta.h"

#include <cmath>
#include <cstdint>

#include "backends.h"

namespace arcweld::testing {
namespace {

using Floats = std::vector<float>;
constexpr DType kFloat = DType::kFloat32;

// One token of one head, with K = 2 and V = 3, small enough to work out on paper.
class DeltaRule : public OnBackend {
 protected:
  struct Example {
    explicit Example(const Floats& pool) : state(device(), pool) {}

    [[nodiscard]] DeltaRuleInputs inputs() const {
      return {q.view(kFloat, {1, 1, 1, 2}), k.view(kFloat, {1, 1, 1, 2}), v.view(kFloat, {1, 1, 1, 3})};
    }
    [[nodiscard]] DeltaRuleOutputs outputs(const Dims& pool_shape) const {
      return {out.view(kFloat, {1, 1, 1, 3}), state.view(kFloat, pool_shape)};
    }
    // softplus(0) is ln 2, so both the decay and beta are 1/2.
    [[nodiscard]] GdnGates halving_gates() const {
      return {zero.view(kFloat, {1, 1, 1}), zero.view(kFloat, {1, 1, 1}), zero.view(kFloat, {1}),
              zero.view(kFloat, {1})};
    }

    Buffer<float> q{device(), {1, 2}};
    Buffer<float> k{device(), {1, -1}};
    Buffer<float> v{device(), {1, 3, 5}};
    Buffer<float> zero{device(), {0}};
    Buffer<float> out{device(), {9, 9, 9}};
    Buffer<float> state;
  };

  static constexpr DeltaRuleOptions kPlain{.scale = 1, .l2norm = false};

  static void expect_near(const Buffer<float>& buffer, const Floats& expected) {
    const Floats actual = buffer.read();
    for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 1e-5) << "element " << i;
  }
};

TEST_P(DeltaRule, AdvancesAKeyValueState) {
  const Example example({2, 4, 6, 8, 10, 12});
  gdn_decode(example.inputs(), example.halving_gates(), StateLayout::kKeyValue, kPlain, example.outputs({1, 1, 2, 3}),
             context());
  expect_near(example.state, {3, 5, 7, 2, 2, 2});
  expect_near(example.out, {7, 9, 11});
}

TEST_P(DeltaRule, AdvancesAValueKeyStateWithGivenGates) {
  const Example example({2, 8, 4, 10, 6, 12});
  const Buffer<float> log_decay(device(), {std::log(0.5F)});
  const Buffer<float> beta(device(), {0.5F});
  gated_delta_rule(example.inputs(), {log_decay.view(kFloat, {1, 1, 1}), beta.view(kFloat, {1, 1, 1})},
                   StateLayout::kValueKey, kPlain, example.outputs({1, 1, 3, 2}), context());
  expect_near(example.state, {3, 2, 5, 2, 7, 2});
  expect_near(example.out, {7, 9, 11});
}

TEST_P(DeltaRule, RefusesTheWrongLayoutBeforeAnyWrite) {
  const Example example(Floats(6, 1));
  EXPECT_THROW(gdn_decode(example.inputs(), example.halving_gates(), StateLayout::kValueKey, {},
                          example.outputs({1, 1, 2, 3}), context()),
               ValueError);
  EXPECT_EQ(example.state.read(), Floats(6, 1));
  EXPECT_EQ(example.out.read(), Floats(3, 9));
}

TEST_P(DeltaRule, ASlotPastThePoolDamagesNothing) {
  const Example example(Floats(12, 1));
  const Buffer<std::int32_t> slots(device(), {1});
  DeltaRuleInputs inputs = example.inputs();
  inputs.slots = slots.view(DType::kInt32, {1});
  const auto run = [&] {
    gdn_decode(inputs, example.halving_gates(), StateLayout::kKeyValue, {}, example.outputs({1, 1, 2, 3}), context());
  };
  if (device().is_cuda()) {
    run();
    EXPECT_TRUE(std::isnan(example.out.read()[2]));
  } else {
    EXPECT_THROW(run(), IndexError);
  }
  EXPECT_EQ(example.state.read(), Floats(12, 1));
}

INSTANTIATE_TEST_SUITE_P(All, DeltaRule, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
