// Block top-k behind a kernel that lets it start long before writing its inputs.
#include <numeric>

#include "backends.h"
#include "cuda/thread.cuh"

namespace arcweld::testing {
namespace {

constexpr int kWidth = 2048;
constexpr int kSelected = 16;

// Later blocks score higher. Request 1 holds position p at place p + 1.
__global__ void write_inputs_late(float* score, int* seq_len, int length, int* slot, int* req_to_token) {
  gpu::await_previous_kernel();
  constexpr int64_t kDelayCycles = 4'000'000;
  for (const int64_t start = clock64(); clock64() - start < kDelayCycles;) {
  }
  for (int id = gpu::thread_index(); id < kWidth; id += gpu::kWarpSize) {
    score[id] = static_cast<float>(id);
    req_to_token[kWidth + id] = id + 1;
  }
  if (gpu::thread_index() > 0) return;
  *seq_len = length;
  *slot = 1;
}

class TopkLaunch : public OnBackend {
 protected:
  // Calls `op(inputs, cache, out)`, and expects the last live ids plus `offset` in `out`.
  template <class Op>
  static void expect_late_inputs_seen(int offset, const Op& op) {
    // The first call loads the kernel, which takes longer than the delay.
    for (const int length : {30, 30, 200, 1000, kWidth}) {
      const Buffer<float> score(device(), std::vector<float>(kWidth));
      const Buffer<int> seq_len(device(), {0});
      const Buffer<int> slot(device(), {0});
      const Buffer<int> req_to_token(device(), std::vector<int>(std::size_t{2} * kWidth));
      const Buffer<int> out(device(), std::vector<int>(kSelected));
      const cudaLaunchConfig_t one_warp{.gridDim = 1, .blockDim = gpu::kWarpSize};
      ASSERT_EQ(cudaLaunchKernelEx(&one_warp, write_inputs_late, score.span().data(), seq_len.span().data(), length,
                                   slot.span().data(), req_to_token.span().data()),
                cudaSuccess);
      op(BlockTopkInputs{score.view(DType::kFloat32, {1, 1, kWidth}), seq_len.view(DType::kInt32, {1}), 1, kSelected},
         BlockTopkCache{req_to_token.view(DType::kInt32, {2, kWidth}), slot.view(DType::kInt32, {1}), 1}, out);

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
