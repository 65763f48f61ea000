// Rotary behind a kernel that lets it start, and prefetch, long before writing its inputs.
#include "arcweld/layer/rotary.h"
#include "slow_producer.cuh"

namespace arcweld::testing {
namespace {

class RotaryLaunch : public OnBackend {};

TEST_P(RotaryLaunch, WaitsForASlowProducer) {
  // One buffer holds x, two rows each of cos and sin, and last the position, whose bits are the integer 1.
  const std::vector<float> values = {1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0x1p-149F};
  for (int call = 0; call < 2; ++call) {  // The first loads the kernel, which takes longer than the delay.
    const Buffer produced(device(), values);
    const Buffer inputs(device(), std::vector<float>(values.size()));
    const Buffer out(device(), std::vector<float>(8));
    const auto view = [&](int at, const Dims& shape, DType dtype = DType::kFloat32) {
      return TensorView(inputs.span().data() + at, dtype, shape, device());
    };
    copy_late(produced, inputs);
    rotary(view(0, {1, 1, 8}), {view(8, {2, 4}), view(16, {2, 4}), view(24, {1}, DType::kInt32)},
           out.view(DType::kFloat32, {1, 1, 8}), context());
    EXPECT_EQ(out.read(), (std::vector<float>{2, 4, -7, -8, 10, 12, 3, 4}));
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, RotaryLaunch, ::testing::Values(Backend::kPortable, Backend::kHopper), backend_name);

}  // namespace
}  // namespace arcweld::testing
