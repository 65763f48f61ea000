// The gated delta rule behind a kernel that lets it start early, and writes its arguments late.
#include <bit>
#include <cmath>
#include <cstdint>

#include "arcweld/decode/gated_delta.h"
#include "slow_producer.cuh"

namespace arcweld::testing {
namespace {

class DeltaRuleLaunch : public OnBackend {};

TEST_P(DeltaRuleLaunch, WaitsForASlowProducer) {
  // Every argument has a page of one buffer. Tokens 0 and 1 are a sequence in slot 1, and token 2 is in none.
  constexpr int kPage = 2048;
  constexpr int kPages = 11;
  std::vector<float> values(std::size_t{kPages} * kPage);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  values[0] = std::bit_cast<float>(1);
  values[kPage] = std::bit_cast<float>(0);
  values[kPage + 1] = std::bit_cast<float>(2);

  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  const auto run = [&](const Buffer<float>& memory, StateLayout layout) {
    const auto page = [&](int64_t index, const Dims& shape, DType dtype = DType::kFloat32) {
      return MutableTensorView(memory.span().data() + index * kPage, dtype, shape, device());
    };
    const Dims vectors{1, 3, 1, 32};
    gdn_decode({page(2, vectors), page(3, vectors), page(4, vectors), page(0, {1}, DType::kInt32),
                page(1, {2}, DType::kInt32)},
               {page(5, {1, 3, 1}), page(6, {1, 3, 1}), page(7, {1}), page(8, {1})}, layout, {},
               {page(9, vectors), page(10, {2, 1, 32, 32})},
               {.stream = stream, .force_portable = context().force_portable});
  };
  for (const StateLayout layout : {StateLayout::kKeyValue, StateLayout::kValueKey}) {
    const Buffer<float> source(device(), values);
    const Buffer<float> early(device(), values);
    const Buffer<float> late(device(), std::vector<float>(values.size()));
    run(early, layout);
    copy_late(source, late, stream);
    run(late, layout);
    EXPECT_NE(early.read(), values);
    EXPECT_EQ(late.read(), early.read());
  }
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
}

INSTANTIATE_TEST_SUITE_P(Gpu, DeltaRuleLaunch, ::testing::Values(Backend::kPortable, Backend::kHopper), backend_name);

}  // namespace
}  // namespace arcweld::testing
