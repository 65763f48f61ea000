// Block top-k behind a kernel that lets it start long before writing its inputs.
#include <bit>
#include <numeric>

#include "arcweld/decode/topk.h"
#include "slow_producer.cuh"

namespace arcweld::testing {
namespace {

constexpr int kWidth = 2048;
constexpr int kSelected = 16;

// All inputs share one buffer of ints. Later blocks score higher, and request 1 holds position p at place p + 1.
constexpr std::ptrdiff_t kScoreAt = 0;
constexpr std::ptrdiff_t kPlacesAt = kWidth;
constexpr std::ptrdiff_t kLengthAt = std::ptrdiff_t{3} * kWidth;
constexpr std::ptrdiff_t kSlotAt = kLengthAt + 1;

std::vector<int> inputs_of_length(int length) {
  std::vector<int> inputs(kSlotAt + 1);
  for (int id = 0; id < kWidth; ++id) {
    inputs[kScoreAt + id] = std::bit_cast<int>(static_cast<float>(id));
    inputs[kPlacesAt + kWidth + id] = id + 1;
  }
  inputs[kLengthAt] = length;
  inputs[kSlotAt] = 1;
  return inputs;
}

class TopkLaunch : public OnBackend {
 protected:
  // Calls `op(inputs, cache, out)`, and expects the last live ids plus `offset` in `out`.
  template <class Op>
  static void expect_late_inputs_seen(int offset, const Op& op) {
    // The first call loads the kernel, which takes longer than the delay.
    for (const int length : {30, 30, 200, 1000, kWidth}) {
      const Buffer<int> produced(device(), inputs_of_length(length));
      const Buffer<int> inputs(device(), std::vector<int>(produced.span().size()));
      const Buffer<int> out(device(), std::vector<int>(kSelected));
      const auto view = [&](std::ptrdiff_t at, const Dims& shape, DType dtype = DType::kInt32) {
        return TensorView(inputs.span().data() + at, dtype, shape, device());
      };
      copy_late(produced, inputs);
      op(BlockTopkInputs{view(kScoreAt, {1, 1, kWidth}, DType::kFloat32), view(kLengthAt, {1}), 1, kSelected},
         BlockTopkCache{view(kPlacesAt, {2, kWidth}), view(kSlotAt, {1}), 1}, out);

      std::vector<int> expected(kSelected);
      std::iota(expected.begin(), expected.end(), length - kSelected + offset);
      EXPECT_EQ(out.read(), expected) << "length " << length;
    }
  }
};

TEST_P(TopkLaunch, IdsWaitForASlowProducer) {
  expect_late_inputs_seen(0, [](const BlockTopkInputs& inputs, const BlockTopkCache&, const Buffer<int>& out) {
    block_topk(inputs, out.view(DType::kInt32, {1, 1, kSelected}), context());
  });
}

TEST_P(TopkLaunch, PagesWaitForASlowProducer) {
  const Buffer<int> lengths(device(), {0});
  expect_late_inputs_seen(1, [&](const BlockTopkInputs& inputs, const BlockTopkCache& cache, const Buffer<int>& out) {
    block_topk_pages(inputs, cache, {out.view(DType::kInt32, {1, kSelected}), lengths.view(DType::kInt32, {1})},
                     context());
  });
  EXPECT_EQ(lengths.read(), std::vector{kSelected});
}

INSTANTIATE_TEST_SUITE_P(Backends, TopkLaunch, ::testing::Values(Backend::kPortable, Backend::kHopper), backend_name);

}  // namespace
}  // namespace arcweld::testing
