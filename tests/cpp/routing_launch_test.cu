// The routing ops behind a kernel that lets them start, and prefetch, long before writing their inputs.
#include <bit>
#include <functional>

#include "arcweld/moe/routing.h"
#include "slow_producer.cuh"

namespace arcweld::testing {
namespace {

class RoutingLaunch : public OnBackend {};

TEST_P(RoutingLaunch, WaitsForASlowProducer) {
  // One buffer holds a token, three rows, two weights, and then integers: the slots' rows, a begin and an end.
  std::vector<float> values = {1, 2, 3, 4, 9, 9, 9, 9, 1, 0, 0, 0, 0, 1, 0, 0, 2, 3};
  for (const int integer : {2, 1, 1, 3}) values.push_back(std::bit_cast<float>(integer));
  const auto integers = [](int first, int second) {
    return std::vector{std::bit_cast<float>(first), std::bit_cast<float>(second)};
  };
  const Buffer produced(device(), values);
  const Buffer stale(device(), std::vector<float>(values.size()));
  const Buffer inputs(device(), values);
  const auto view = [&](int at, const Dims& shape, DType dtype = DType::kFloat32) {
    return TensorView(inputs.span().data() + at, dtype, shape, device());
  };
  const TensorView token = view(0, {4});
  const TensorView matrix = view(4, {3, 4});
  const TensorView weights = view(16, {2});
  const MoePlan plan{view(18, {2}, DType::kInt32), {view(20, {1}, DType::kInt32), view(21, {1}, DType::kInt32)}};

  const auto expect = [&](const std::vector<float>& expected, const std::function<void(float*)>& op) {
    for (int call = 0; call < 2; ++call) {  // The first loads the kernel, which takes longer than the delay.
      const Buffer out(device(), std::vector<float>(expected.size(), -1));
      copy_late(stale, inputs);
      copy_late(produced, inputs);
      op(out.span().data());
      EXPECT_EQ(out.read(), expected);
    }
  };
  const auto output = [&](float* at, const Dims& shape, DType dtype = DType::kFloat32) {
    return MutableTensorView(at, dtype, shape, device());
  };
  expect({0, 0, 0, 0, 1, 2, 3, 4, 1, 2, 3, 4},
         [&](float* out) { moe_dispatch(token, plan, output(out, {3, 4}), context()); });
  expect({3, 2, 0, 0}, [&](float* out) { moe_combine(matrix, weights, plan, output(out, {4}), context()); });
  expect({0, 0, 0, 0, 3, 6, 9, 12, 2, 4, 6, 8, 2, 1}, [&](float* out) {
    moe_combine_backward(matrix, weights, plan, token, {output(out, {3, 4}), output(out + 12, {2})}, context());
  });
  expect(integers(0, 3), [&](float* out) {
    moe_plan_from_counts(plan.experts.ends, 5, output(out, {1}, DType::kInt32), output(out + 1, {1}, DType::kInt32),
                         context());
  });
  // As ids for one expert, the slots' rows are both skipped. Stale zeros wouldn't be.
  const Buffer<std::byte> workspace(device(), std::vector<std::byte>(1024));
  const Buffer rows(device(), std::vector<int>(2));
  Context with_workspace = context();
  with_workspace.workspace = workspace.span();
  expect(integers(0, 0), [&](float* out) {
    moe_plan({plan.rows, 1}, rows.view(DType::kInt32, {2}), output(out, {1}, DType::kInt32),
             output(out + 1, {1}, DType::kInt32), with_workspace);
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, RoutingLaunch, ::testing::Values(Backend::kPortable, Backend::kHopper),
                         backend_name);

}  // namespace
}  // namespace arcweld::testing
