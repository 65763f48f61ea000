
#include "arcweld/loss/policy.h"

#include <cmath>
#include <cstdint>

#include "backends.h"

namespace arcweld::testing {
namespace {

// Two sequences of three tokens. The first's last token is masked.
class PolicyLoss : public OnBackend {
 protected:
  static Buffer<float> floats(const std::vector<float>& values) { return {device(), values}; }
  static MutableTensorView tokens(const Buffer<float>& buffer) { return buffer.view(DType::kFloat32, {2, 3}); }
  static MutableTensorView scalar(const Buffer<float>& buffer) { return buffer.view(DType::kFloat32, {}); }

  static void expect_near(const Buffer<float>& actual, const std::vector<double>& expected) {
    const std::vector<float> values = actual.read();
    for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(values[i], expected[i], 1e-6) << "at " << i;
  }

  // Buffers are made here, not in the fixture, which is also built for a back end that is then skipped.
  struct Example {
    Buffer<float> logp = floats({-1.0F, -1.4F, NAN, -2.0F, -2.0F, -2.0F});
    Buffer<float> old_logp = floats({-1.5F, -1.1F, NAN, -2.0F, -1.0F, -1.5F});
    Buffer<float> advantages = floats({2, -1});
    Buffer<std::uint8_t> mask{device(), {1, 1, 0, 1, 1, 1}};

    [[nodiscard]] PolicyProblem problem(PolicyLevel level) const {
      const TensorView by_sequence(advantages.span().data(), DType::kFloat32, {2, 3}, {1, 0}, device());
      return {.logp = tokens(logp),
              .inputs = {.old_logp = tokens(old_logp), .advantages = by_sequence},
              .mask = mask.view(DType::kBool, {2, 3}),
              .level = level};
    }
  };

  static void expect_results(PolicyLevel level, double loss, double clip_fraction, const std::vector<double>& slopes) {
    const Example example;
    const auto out = floats({NAN});
    const auto clipped = floats({NAN});
    const auto upstream = floats({5});
    const auto gradient = floats(std::vector<float>(6, NAN));
    call(policy_loss_workspace_bytes, policy_loss, example.problem(level),
         PolicyOutputs{.loss = scalar(out), .clip_fraction = scalar(clipped)}, std::nullopt);
    call(policy_loss_backward_workspace_bytes, policy_loss_backward, example.problem(level), scalar(upstream),
         tokens(gradient));
    expect_near(out, {loss});
    expect_near(clipped, {clip_fraction});
    expect_near(gradient, slopes);
  }
};

TEST_P(PolicyLoss, ClipsEachToken) {
  const double gain = -2 * std::exp(-0.3);
  expect_results(PolicyLevel::kToken, (-2 * 1.2 + gain + 1 + 0.8 + 0.8) / 5, 0.6, {0, gain, 0, 1, 0, 0});
}

TEST_P(PolicyLoss, ClipsWholeSequences) {
  const double gain = -2 * std::exp(0.1);
  expect_results(PolicyLevel::kSequence, (2 * gain + 3 * 0.8) / 5, 0.6, {gain, gain, 0, 0, 0, 0});
}

TEST_P(PolicyLoss, RefusesOutputsThatItCannotFill) {
  const Example example;
  const PolicyProblem problem = example.problem(PolicyLevel::kToken);
  const auto out = floats(std::vector<float>(6));
  EXPECT_THROW(policy_loss_workspace_bytes(problem, {.loss = tokens(out)}, std::nullopt, context()), ValueError);
  EXPECT_THROW(policy_loss_workspace_bytes(problem, {.loss = scalar(out), .kl = scalar(out)}, std::nullopt, context()),
               ValueError);
}

INSTANTIATE_TEST_SUITE_P(On, PolicyLoss, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
