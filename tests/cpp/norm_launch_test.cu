// The norms behind a kernel that lets them start, and prefetch, long before writing their inputs.
#include "arcweld/layer/norm.h"
#include "slow_producer.cuh"

namespace arcweld::testing {
namespace {

class NormLaunch : public OnBackend {
 protected:
  // `run(problem, dy, out, context)` gets a row whose root mean square is 2, with a weight of 3.
  template <class Run>
  static void expect_after_slow_producer(const Run& run, const std::vector<float>& expected) {
    const std::vector<float> values = {2, -2, 2, -2, 3, 3, 3, 3, 1, 1, -1, -1};
    for (int call = 0; call < 2; ++call) {  // The first loads the kernel, which takes longer than the delay.
      const Buffer produced(device(), values);
      const Buffer inputs(device(), std::vector<float>(values.size()));
      const Buffer out(device(), std::vector<float>(4));
      const Buffer workspace(device(), std::vector<std::byte>(1024));
      const auto view = [&](int at) { return TensorView(inputs.span().data() + at, DType::kFloat32, {4}, device()); };
      Context with_workspace = context();
      with_workspace.workspace = workspace.span();
      copy_late(produced, inputs);
      run(NormProblem{view(0), view(4), 0}, view(8), out.view(DType::kFloat32, {4}), with_workspace);
      const std::vector<float> actual = out.read();
      for (int i = 0; i < 4; ++i) EXPECT_FLOAT_EQ(actual[i], expected[i]);
    }
  }
};

TEST_P(NormLaunch, ForwardWaits) {
  expect_after_slow_producer([](auto problem, auto /*dy*/, auto out, auto context) { rms_norm(problem, out, context); },
                             {3, -3, 3, -3});
}

TEST_P(NormLaunch, BackwardWaits) {
  expect_after_slow_producer(
      [](auto problem, auto dy, auto out, auto context) { rms_norm_backward(problem, dy, {}, {.x = out}, context); },
      {1.5, 1.5, -1.5, -1.5});
}

// The sum of the shares starts while the kernel that writes them is itself still waiting.
TEST_P(NormLaunch, TheSumOfTheSharesWaits) {
  expect_after_slow_producer(
      [](auto problem, auto dy, auto out, auto context) { layer_norm_backward(problem, dy, {.weight = out}, context); },
      {1, -1, -1, 1});
}

INSTANTIATE_TEST_SUITE_P(Backends, NormLaunch, ::testing::Values(Backend::kPortable, Backend::kHopper), backend_name);

}  // namespace
}  // namespace arcweld::testing
